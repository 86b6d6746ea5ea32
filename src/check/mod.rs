//! Implements `flexor check`, with which a driver's author tests the driver through a volume's life
//! cycle. It uses the agent's own code and needs no cluster.

mod life_cycle;
mod report;

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::Context;
use flexor_api::DriverName;

use self::{life_cycle::LifeCycle, report::Report};
use crate::{
    cluster::pod::PodId,
    host::{HostError, files, mount, namespaces, process, runner::Runner},
    protocol::{
        call::Sizes,
        driver::Settings,
        flex::FlexExecutable,
        options::{MountContext, Secrets},
        redact::Redactor,
    },
    state::{layout::Layout, volume::VolumeSpec},
    support::lock,
};

/// The driver to check, and the volume to check it with.
pub struct Check {
    pub name: DriverName,
    pub executable: PathBuf,
    pub content: Vec<u8>,
    pub options: BTreeMap<String, String>,
    pub secrets: Secrets,
    pub assume_blank: bool,
    pub fs_type: String,
    pub fs_group: Option<u32>,
    pub read_only: bool,
    pub verify_mount: bool,
    pub grow: Option<Sizes>,
    pub timeout: Duration,
    pub is_text: bool,
}

impl Check {
    /// Prints the report, and returns whether the driver passed. `interruption` returns a future
    /// that completes on Ctrl-C.
    pub fn run<F: Future<Output = ()>>(
        self,
        interruption: fn() -> std::io::Result<F>,
    ) -> anyhow::Result<bool> {
        namespaces::isolate_mounts()?;
        // As a subreaper, this process becomes the parent of any daemons that the driver leaves, so
        // it can kill them.
        rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
        let root = std::env::temp_dir()
            .canonicalize()?
            .join(format!("flexor-check-{:016x}", fastrand::u64(..)));
        std::fs::create_dir(&root).with_context(|| format!("cannot create {}", root.display()))?;
        let content = self.content.clone();
        let mut life_cycle = self.prepare(&root)?;
        let report = life_cycle.report.clone();
        tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
            tokio::select! {
                () = interruption()? => lock(&report).fault("interrupted: what the driver attached may still be attached"),
                () = life_cycle.run(&content) => {}
                outcome = process::reap_orphans() => outcome?,
            }
            anyhow::Ok(())
        })?;
        life_cycle.clean_up(&root);
        let report = lock(&report);
        report.finish()?;
        Ok(report.passed())
    }

    fn prepare(self, root: &Path) -> Result<LifeCycle, HostError> {
        // Under /tmp, this path has the same depth as /var/lib/kubelet. That matters to drivers
        // that pick a path component by its position from the left.
        let layout = Layout::without_kubelet(&root.join("state"));
        files::create_folders(&layout.state, 0o750)?;
        let mut redactor = Redactor::for_author();
        redactor.learn(&self.secrets);
        let report = Arc::new(Mutex::new(Report::new(
            &self.name,
            redactor.clone(),
            self.is_text,
        )));
        if rustix::fs::access(&self.executable, rustix::fs::Access::EXEC_OK).is_err()
            && !mount::is_noexec(&self.executable)
        {
            make_executable(&self.executable, &self.content, root)?;
            lock(&report).note(
                "the file is not executable. Flexor makes a driver executable when it installs it",
            );
        }
        let observed = report.clone();
        let environment = std::env::vars_os().filter_map(|(name, value)| {
            Some((name.into_string().ok()?, value.into_string().ok()?))
        });
        let runner = Arc::new(Runner::unisolated(environment.collect()));
        let settings = Settings {
            verify_mount: self.verify_mount,
            redactor,
            observer: Some(Arc::new(move |arguments, outcome, took| {
                lock(&observed).call(arguments, outcome, took)
            })),
            ..Settings::new(
                self.name,
                self.executable,
                runner,
                self.timeout,
                layout.state.join("lock"),
            )
        };
        let pod = PodId {
            namespace: "default".into(),
            name: "flexor-check".into(),
            uid: format!("{:08x}-0000-4000-8000-000000000000", fastrand::u32(..)),
        };
        Ok(LifeCycle {
            driver: FlexExecutable(settings),
            volume: VolumeSpec {
                name: "flexor-check".into(),
                namespace: Some(pod.namespace.clone()),
                fs_type: self.fs_type,
                read_only: self.read_only,
                options: self.options,
            },
            context: MountContext {
                pod,
                service_account: "default".into(),
                fs_group: self.fs_group,
                secrets: self.secrets,
            },
            assume_blank: self.assume_blank,
            grow: self.grow,
            layout,
            report,
        })
    }
}

/// Bind-mounts an executable copy over the file, only in this mount namespace. The driver keeps its
/// path and the files beside it.
fn make_executable(driver: &Path, content: &[u8], scratch: &Path) -> Result<(), HostError> {
    let copy = scratch.join("driver");
    files::write_new(&copy, content, 0o755)?;
    mount::bind(&copy, driver)?;
    files::remove_file(&copy)
}
