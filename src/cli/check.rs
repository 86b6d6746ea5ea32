//! Defines the flags of `flexor check`, and starts the check.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    process::ExitCode,
    time::Duration,
};

use anyhow::Context;
use flexor_api::{Amount, DEFAULT_TIMEOUT_SECONDS, DriverName, KubeletPlugin};

use super::{Format, termination};
use crate::{
    check::{Check, Manifest, Subject},
    host::files,
    protocol::{
        call::Sizes,
        options::{self, Secrets},
    },
};

#[derive(clap::Args)]
pub struct Arguments {
    /// A FlexDriver's YAML, - for YAML on stdin, or a FlexVolume driver's executable
    path: PathBuf,
    /// An option of the volume. May be repeated
    #[arg(long = "option", short = 'o', value_name = "KEY=VALUE", value_parser = pair)]
    options: Vec<(String, String)>,
    /// A key of the volume's Secret, with its raw value. May be repeated
    #[arg(long = "secret", short = 's', value_name = "KEY=VALUE")]
    secrets: Vec<String>,
    /// A key of the volume's Secret, with the file that holds its value. May be repeated
    #[arg(long = "secret-file", value_name = "KEY=PATH", value_parser = pair)]
    secret_files: Vec<(String, String)>,
    /// The driver's name, or which FlexDriver of the file to check [default: from a vendor~name folder around it, else example/<its file name>]
    #[arg(long, value_name = "VENDOR/NAME")]
    driver: Option<DriverName>,
    /// The volume's filesystem type
    #[arg(
        long,
        default_value = "",
        hide_default_value = true,
        value_name = "TYPE"
    )]
    fs_type: String,
    /// The pod's fsGroup
    #[arg(long, value_name = "GID")]
    fs_group: Option<u32>,
    /// Ask for a read-only volume
    #[arg(long)]
    read_only: bool,
    /// Accept a mount call that mounts nothing, as verifyMount: false does
    #[arg(long)]
    no_verify_mount: bool,
    /// Do not report what only the kubelet would fail on. A FlexDriver implies this, unless the kubelet runs its driver
    #[arg(long)]
    csi_only: bool,
    /// A folder with the files of the FlexDriver's root image, to run the driver in. Mount points are made in it
    #[arg(long, value_name = "FOLDER")]
    root: Option<PathBuf>,
    /// Also grow the mounted volume from one size to another, such as 1Gi:2Gi
    #[arg(long, value_name = "OLD:NEW", value_parser = sizes)]
    grow: Option<Sizes>,
    /// Use storage that exists. Without this, a driver that can provision makes a volume of 1Gi, or of --grow's first size, and deletes it
    #[arg(long = "static")]
    is_static: bool,
    /// How long each call may run [default: the FlexDriver's timeoutSeconds, else 90]
    #[arg(long, visible_alias = "timeout", value_name = "SECONDS", value_parser = clap::value_parser!(u32).range(1..))]
    timeout_seconds: Option<u32>,
    #[arg(long, value_enum, ignore_case = true, default_value_t = Format::Text)]
    output: Format,
}

fn pair(text: &str) -> Result<(String, String), &'static str> {
    let split = text.split_once('=').filter(|(key, _)| !key.is_empty());
    split
        .map(|(key, value)| (key.to_owned(), value.to_owned()))
        .ok_or("write KEY=VALUE")
}

fn sizes(text: &str) -> Result<Sizes, &'static str> {
    let sizes = text
        .split_once(':')
        .and_then(|(old, new)| Amount::parse_size(old).zip(Amount::parse_size(new)));
    sizes
        .filter(|(old, new)| old < new)
        .map(|(old, new)| Sizes { old, new })
        .ok_or("write the present size and a larger one, such as 1Gi:2Gi")
}

impl Arguments {
    fn subject(&self) -> anyhow::Result<Subject> {
        let is_stdin = self.path == Path::new("-");
        // Symlinks are not resolved, because a driver's behaviour may depend on the name that it is
        // called by.
        let path = std::path::absolute(if is_stdin {
            "/dev/stdin".as_ref()
        } else {
            self.path.as_path()
        })?;
        let content = std::fs::read(&path)
            .with_context(|| format!("cannot read the driver {}", path.display()))?;
        let text = String::from_utf8_lossy(&content);
        let has_yaml_name = path.extension().is_some_and(|own| {
            ["yaml", "yml", "json"]
                .iter()
                .any(|name| own.eq_ignore_ascii_case(name))
        });
        let is_program = text.starts_with("#!") || text.starts_with("\x7fELF");
        if !is_stdin && !has_yaml_name && (is_program || !text.contains("FlexDriver")) {
            anyhow::ensure!(
                self.root.is_none(),
                "--root needs a FlexDriver's YAML, and not an executable"
            );
            return Ok(Subject::Executable(path));
        }
        let folder = if is_stdin {
            Path::new(".")
        } else {
            path.parent().unwrap_or(&path)
        };
        let manifest = Manifest::parse(&text, self.driver.as_ref(), folder)
            .with_context(|| format!("cannot check {}", self.path.display()))?;
        let root = (self.root.as_ref().map(std::fs::canonicalize).transpose())
            .context("cannot find the --root folder")?;
        Ok(Subject::Manifest {
            manifest: Box::new(manifest),
            root,
        })
    }

    fn secrets(&self) -> anyhow::Result<Secrets> {
        let mut secrets = BTreeMap::new();
        // These are not parsed by clap, because its error message would print the secret value.
        for secret in &self.secrets {
            let (key, value) = pair(secret)
                .map_err(|remedy| anyhow::anyhow!("a --secret has no key: {remedy}"))?;
            secrets.insert(key, value.into_bytes());
        }
        for (key, file) in &self.secret_files {
            secrets.insert(
                key.clone(),
                std::fs::read(file)
                    .with_context(|| format!("cannot read the --secret-file {file}"))?,
            );
        }
        Ok(Secrets(secrets))
    }

    fn driver_name(&self, executable: &Path) -> anyhow::Result<DriverName> {
        let around = executable
            .parent()
            .map(files::name_of)
            .filter(|folder| folder.contains('~'));
        let guessed = around
            .and_then(|folder| DriverName::of_folder(&folder))
            .or_else(|| {
                format!("example/{}", files::name_of(executable))
                    .parse()
                    .ok()
            });
        self.driver
            .clone()
            .or(guessed)
            .context("the file's name makes no driver name: pass --driver VENDOR/NAME")
    }
}

pub fn run(arguments: Arguments) -> anyhow::Result<ExitCode> {
    let (subject, secrets) = (arguments.subject()?, arguments.secrets()?);
    let (name, spec, is_run_by_kubelet) = match &subject {
        Subject::Executable(executable) => (arguments.driver_name(executable)?, None, true),
        Subject::Manifest { manifest, .. } => {
            let Manifest { spec, revision } = &**manifest;
            let is_direct =
                revision.kubelet_plugin == KubeletPlugin::Direct && !revision.needs_flexor();
            (revision.driver.clone(), Some(spec.clone()), is_direct)
        }
    };
    let timeout_seconds = arguments
        .timeout_seconds
        .or(spec.as_ref().map(|spec| spec.timeout_seconds));
    let mut options = arguments.options.iter().cloned().collect();
    let assume_blank = options::take_flag(&mut options, options::ASSUME_BLANK)?;
    let refresh_seconds = options::take_refresh_seconds(&mut options)?;
    options::check_keys(&options).context("an --option is not allowed")?;
    let check = Check {
        name,
        subject,
        is_run_by_kubelet: is_run_by_kubelet && !arguments.csi_only,
        options,
        secrets,
        assume_blank,
        refresh_seconds,
        fs_type: arguments.fs_type,
        fs_group: arguments.fs_group,
        read_only: arguments.read_only,
        verify_mount: !arguments.no_verify_mount && spec.is_none_or(|spec| spec.verify_mount),
        grow: arguments.grow,
        is_static: arguments.is_static,
        timeout: Duration::from_secs(timeout_seconds.unwrap_or(DEFAULT_TIMEOUT_SECONDS).into()),
        is_text: arguments.output == Format::Text,
    };
    Ok(if check.run(termination)? {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    })
}
