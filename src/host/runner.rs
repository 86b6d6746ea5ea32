//! Runs a program on the host under a [`supervisor`](super::supervisor).

use std::{
    collections::BTreeMap,
    io,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::Stdio,
    time::Duration,
};

use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    process::Command,
    sync::Semaphore,
};

use super::{
    HostError, cgroup,
    supervisor::{End, LEAVE_CGROUPS, Outcome, Request, SUPERVISE},
};

/// A supervisor uses the agent's memory until it has left the agent's cgroup, so only a few start
/// at once.
static STARTING: Semaphore = Semaphore::const_new(4);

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
    awaited_mount: Option<PathBuf>,
}

impl Runner {
    pub fn unisolated(mut environment: BTreeMap<String, String>) -> Self {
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
        Self {
            isolation: Isolation::None,
            environment,
            own_cgroups: None,
            awaited_mount: None,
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
            let trial = runner.run(
                Path::new("systemd-run"),
                vec!["--version".into()],
                Duration::from_secs(10),
                None,
            );
            match trial.await.end {
                End::Exited(0) => return Ok(runner),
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

    pub fn with_first_on_path(&self, folder: &Path) -> Self {
        let mut runner = self.clone();
        runner.environment.insert(
            "PATH".to_owned(),
            format!("{}:{}", folder.display(), self.search_path()),
        );
        runner
    }

    /// Returns a runner whose calls last until the daemons that they start have mounted on the
    /// folder, or have exited.
    pub fn awaiting_mount_on(&self, folder: &Path) -> Self {
        Self {
            awaited_mount: Some(folder.to_owned()),
            ..self.clone()
        }
    }

    pub fn isolation(&self) -> Isolation {
        self.isolation
    }

    pub fn environment(&self) -> &BTreeMap<String, String> {
        &self.environment
    }

    pub fn search_path(&self) -> &str {
        self.environment.get("PATH").map_or("", String::as_str)
    }

    /// Whether a call would find this command.
    pub fn finds(&self, command: &str) -> bool {
        self.search_path().split(':').any(|folder| {
            let file = Path::new(folder).join(command).metadata();
            file.is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
        })
    }

    /// Runs the program until it exits or times out. Dropping the future does not stop it. `lock`
    /// is the file to lock during the call, and the call's name to write in it.
    pub async fn run(
        &self,
        program: &Path,
        arguments: Vec<String>,
        timeout: Duration,
        lock: Option<(&Path, &str)>,
    ) -> Outcome {
        let request = Request {
            program: program.to_owned(),
            arguments,
            environment: self.environment.clone(),
            timeout,
            lock: lock.map(|(path, call)| (PathBuf::from(path), call.to_owned())),
            awaited_mount: self.awaited_mount.clone(),
        };
        // The supervisor may wait one timeout for the lock and another for the call.
        match tokio::time::timeout(
            2 * timeout + Duration::from_secs(30),
            self.supervise(&request),
        )
        .await
        {
            Ok(Ok(outcome)) => outcome,
            Ok(Err(error)) => Outcome::not_started(&io::Error::other(error.to_string())),
            Err(_) => Outcome::silent(End::TimedOut),
        }
    }

    /// The request travels on stdin, so that no secret reaches the supervisor's argv or systemd.
    async fn supervise(&self, request: &Request) -> io::Result<Outcome> {
        let own_binary = format!("/proc/{}/exe", std::process::id());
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
                command.arg0("flexor");
                command
            }
        };
        command
            .arg(SUPERVISE)
            .env_clear()
            .env("PATH", self.search_path());
        command.envs(
            self.own_cgroups
                .iter()
                .map(|cgroups| (LEAVE_CGROUPS, cgroups)),
        );
        let permit = STARTING.acquire().await;
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()?;
        let (Some(mut stdin), Some(stdout), Some(mut stderr)) =
            (child.stdin.take(), child.stdout.take(), child.stderr.take())
        else {
            return Err(io::Error::other("the supervisor has no pipes"));
        };
        // Reap the supervisor when it exits, which may be long after its answer.
        tokio::spawn(async move { child.wait().await });
        // Ignore a write error. If the supervisor has died, its stderr explains more than a broken
        // pipe.
        let _ = stdin.write_all(&serde_json::to_vec(request)?).await;
        drop(stdin);
        let (mut stdout, mut answer) = (BufReader::new(stdout), String::new());
        stdout.read_line(&mut answer).await?;
        drop(permit);
        if answer == "\n" {
            answer.clear();
            stdout.read_line(&mut answer).await?;
        }
        if answer.is_empty() {
            stderr.read_to_string(&mut answer).await?;
            return Err(io::Error::other(format!(
                "its supervisor ended without an answer: {}",
                answer.trim()
            )));
        }
        // Drop the parse error. It would quote the call's output, which is not redacted yet.
        serde_json::from_str(&answer)
            .map_err(|_| io::Error::other("its supervisor's answer was cut short"))
    }
}
