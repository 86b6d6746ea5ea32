//! Runs a program on the host under a [`supervisor`](super::supervisor).

use std::{
    collections::BTreeMap,
    io,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::{process::Command, task::JoinHandle};

use super::{
    root::{HOST, Root},
    supervisor::{End, LEAVE_CGROUPS, Outcome, Request, SUPERVISE, Supervisor},
};
use crate::{
    host::{
        HostError,
        process::{PROGRAM, cgroup, own_binary},
    },
    support::lock,
};

type Starting = JoinHandle<io::Result<Supervisor>>;

const SYSTEM_PATH: [&str; 6] = [
    "/usr/local/sbin",
    "/usr/local/bin",
    "/usr/sbin",
    "/usr/bin",
    "/sbin",
    "/bin",
];

/// Where calls run.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub enum Isolation {
    SystemdScope,
    CgroupV1,
    CgroupV2,
    /// In the caller's own cgroup, for `flexor check`.
    None,
}

#[derive(Clone, Debug)]
pub struct Runner {
    isolation: Isolation,
    environment: BTreeMap<String, String>,
    own_cgroups: Option<String>,
    /// systemd takes longer to make a scope than most calls take to run. So each call starts the next one's supervisor.
    spare: Option<Arc<Mutex<Option<Starting>>>>,
    /// The folder with a driver's `files`, which comes first on `PATH`.
    files: Option<PathBuf>,
    /// The root in which programs run, and the environment of its image.
    root: Option<(Root, BTreeMap<String, String>)>,
}

impl Runner {
    pub fn unisolated(environment: BTreeMap<String, String>) -> Self {
        Self {
            isolation: Isolation::None,
            environment: with_system_path(environment),
            own_cgroups: None,
            spare: None,
            files: None,
            root: None,
        }
    }

    pub fn isolated(
        environment: BTreeMap<String, String>,
        isolation: Isolation,
    ) -> Result<Self, HostError> {
        Ok(Self {
            isolation,
            own_cgroups: Some(cgroup::own()?),
            ..Self::unisolated(environment)
        })
    }

    /// Uses systemd scopes if the host runs systemd and can create one. Otherwise uses a separate
    /// cgroup for drivers.
    pub async fn for_host(environment: BTreeMap<String, String>) -> Result<Self, HostError> {
        let mut runner = Self::isolated(environment, Isolation::None)?;
        if Path::new("/run/systemd/system").is_dir() {
            runner.isolation = Isolation::SystemdScope;
            let trial = runner.run(Request {
                program: "systemd-run".into(),
                arguments: vec!["--version".into()],
                timeout: Duration::from_secs(10),
                ..Request::default()
            });
            match trial.await.end {
                End::Exited(0) => {
                    return Ok(Self {
                        spare: Some(Arc::default()),
                        ..runner
                    });
                }
                end => tracing::warn!(
                    ?end,
                    "systemd gave no scope, so drivers get a cgroup of their own"
                ),
            }
        }
        runner.isolation = if cgroup::is_v2() {
            Isolation::CgroupV2
        } else {
            Isolation::CgroupV1
        };
        Ok(runner)
    }

    pub fn with_files(self, folder: PathBuf) -> Self {
        Self {
            files: Some(folder),
            ..self
        }
    }

    /// The host's variables name the host's files, so a root takes only its proxy settings.
    pub fn with_root(self, root: Root, from_image: BTreeMap<String, String>) -> Self {
        let mut environment = self.environment.clone();
        environment.retain(|name, _| name.to_lowercase().ends_with("_proxy"));
        environment.extend(from_image);
        Self {
            root: Some((root, with_system_path(environment))),
            ..self
        }
    }

    pub fn without_root(&self) -> Self {
        Self {
            root: None,
            ..self.clone()
        }
    }

    pub fn has_root(&self) -> bool {
        self.root.is_some()
    }

    /// Says where programs have to be, for an error message.
    pub fn place(&self) -> &'static str {
        if self.has_root() {
            "the root image"
        } else {
            "the node"
        }
    }

    /// What a program has to put before a path of the host.
    pub fn host_prefix(&self) -> &'static str {
        if self.has_root() { HOST } else { "" }
    }

    pub fn isolation(&self) -> Isolation {
        self.isolation
    }

    pub fn environment(&self) -> &BTreeMap<String, String> {
        &self.environment
    }

    fn search_path(&self) -> &str {
        self.environment.get("PATH").map_or("", String::as_str)
    }

    fn call_environment(&self) -> &BTreeMap<String, String> {
        self.root
            .as_ref()
            .map_or(&self.environment, |(_, environment)| environment)
    }

    /// Whether a call would find this command.
    pub fn finds(&self, command: &str) -> bool {
        command == PROGRAM || self.with_command(command, |_| Some(())).is_some()
    }

    /// Looks for a command as a call would, and passes its file to `work`.
    pub fn with_command<T: Send>(
        &self,
        command: &str,
        work: impl Fn(&Path) -> Option<T> + Sync,
    ) -> Option<T> {
        let try_file = |file: PathBuf| {
            let metadata = file.metadata().ok()?;
            (metadata.is_file() && metadata.permissions().mode() & 0o111 != 0)
                .then(|| work(&file))?
        };
        let on_path = || {
            let mut folders = self.call_environment().get("PATH")?.split(':');
            folders.find_map(|folder| try_file(Path::new(folder).join(command)))
        };
        let own = self.files.as_ref().filter(|_| !command.contains('/'));
        own.and_then(|folder| try_file(folder.join(command)))
            .or_else(
                || match (&self.root, Path::new(command).strip_prefix(HOST)) {
                    (None, _) => on_path(),
                    (Some(_), Ok(on_host)) => try_file(Path::new("/").join(on_host)),
                    (Some((root, _)), Err(_)) => root.inspect(on_path).ok()?,
                },
            )
    }

    /// Runs the program until it exits or times out. Dropping the future does not stop it.
    pub async fn run(&self, request: Request) -> Outcome {
        self.run_with_folders(request, vec![]).await
    }

    /// Like [`Self::run`]. In a root, the program sees the host's `folders` at their own paths.
    pub async fn run_with_folders(&self, mut request: Request, folders: Vec<PathBuf>) -> Outcome {
        let mut environment = self.call_environment().clone();
        if request.is_command {
            environment.retain(|name, _| !name.starts_with("OPT_") && !name.starts_with("FLEXOR_"));
        }
        for folder in request.tool_folder.iter().chain(&self.files) {
            if let Some(path) = environment.get_mut("PATH") {
                *path = format!("{}:{path}", folder.display());
            }
        }
        environment.append(&mut request.environment);
        request.environment = environment;
        request.root = self.root.clone().map(|(mut root, _)| {
            root.folders.extend(folders);
            root
        });
        let timeout = request.timeout;
        // The supervisor may wait one timeout for the lock and another for the call.
        match tokio::time::timeout(
            2 * timeout + Duration::from_secs(30),
            self.run_under_supervisor(&request),
        )
        .await
        {
            Ok(Ok(outcome)) => outcome,
            Ok(Err(error)) => Outcome::not_started(&io::Error::other(error.to_string())),
            Err(_) => Outcome::silent(End::TimedOut),
        }
    }

    /// Returns the command for a hidden subcommand of this program, which has to begin with [`super::supervisor::leave_agent`].
    pub fn outside_agent(&self, subcommand: &str) -> Command {
        let own_binary = own_binary();
        let mut command = match self.isolation {
            Isolation::SystemdScope => {
                let mut command = Command::new("systemd-run");
                command.args([
                    "--scope",
                    "--quiet",
                    "--collect",
                    "--description=Flexor driver call",
                    "--",
                    &own_binary,
                ]);
                command
            }
            _ => {
                let mut command = Command::new(own_binary);
                command.arg0(PROGRAM);
                command
            }
        };
        command
            .arg(subcommand)
            .env_clear()
            .env("PATH", self.search_path());
        command.envs(
            self.own_cgroups
                .iter()
                .map(|cgroups| (LEAVE_CGROUPS, cgroups)),
        );
        command
    }

    async fn run_under_supervisor(&self, request: &Request) -> io::Result<Outcome> {
        let start = || Supervisor::start(self.outside_agent(SUPERVISE));
        let spare = (self.spare.as_ref()).and_then(|own| lock(own).replace(tokio::spawn(start())));
        if let Some(spare) = spare
            && let Ok(Ok(mut supervisor)) = spare.await
            && supervisor.is_waiting()
        {
            return supervisor.run(request).await;
        }
        start().await?.run(request).await
    }
}

fn with_system_path(mut environment: BTreeMap<String, String>) -> BTreeMap<String, String> {
    let given = environment.get("PATH").map_or("", String::as_str);
    let mut path: Vec<&str> = given
        .split(':')
        .filter(|folder| folder.starts_with('/'))
        .collect();
    path.extend(
        SYSTEM_PATH
            .iter()
            .filter(|folder| !given.split(':').any(|own| own == **folder)),
    );
    environment.insert("PATH".to_owned(), path.join(":"));
    environment
}
