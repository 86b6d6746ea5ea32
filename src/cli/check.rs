//! Defines the flags of `flexor check`, and starts the check.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    process::ExitCode,
    time::Duration,
};

use anyhow::Context;
use flexor_api::{Amount, DEFAULT_TIMEOUT_SECONDS, DriverName};

use super::{Format, termination};
use crate::{
    host::files,
    protocol::{
        call::Sizes,
        options::{
            Secrets, {self},
        },
    },
};

#[derive(clap::Args)]
pub struct Arguments {
    /// The driver's executable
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
    /// The driver's name [default: from a vendor~name folder around it, else example/<its file name>]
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
    /// Also grow the mounted volume from one size to another, such as 1Gi:2Gi
    #[arg(long, value_name = "OLD:NEW", value_parser = sizes)]
    grow: Option<Sizes>,
    /// How long each call may run
    #[arg(long, visible_alias = "timeout", default_value_t = DEFAULT_TIMEOUT_SECONDS, value_name = "SECONDS", value_parser = clap::value_parser!(u32).range(1..))]
    timeout_seconds: u32,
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
    // Symlinks are not resolved, because a driver's behaviour may depend on the name that it is
    // called by.
    let executable = std::path::absolute(&arguments.path)?;
    let content = std::fs::read(&executable)
        .with_context(|| format!("cannot read the driver {}", executable.display()))?;
    let (name, secrets) = (arguments.driver_name(&executable)?, arguments.secrets()?);
    let mut options = arguments.options.iter().cloned().collect();
    let assume_blank = options::take_assume_blank(&mut options)?;
    options::check_keys(&options).context("an --option is not allowed")?;
    let check = crate::check::Check {
        name,
        executable,
        content,
        options,
        secrets,
        assume_blank,
        fs_type: arguments.fs_type,
        fs_group: arguments.fs_group,
        read_only: arguments.read_only,
        verify_mount: !arguments.no_verify_mount,
        grow: arguments.grow,
        timeout: Duration::from_secs(arguments.timeout_seconds.into()),
        is_text: arguments.output == Format::Text,
    };
    Ok(if check.run(termination)? {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    })
}
