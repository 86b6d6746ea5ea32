//! Runs `kubectl flexor` through kubectl, as a user does.

use std::{path::Path, process::Command};

use super::{Case, json, lab_folder};

pub struct Outcome {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl std::fmt::Debug for Outcome {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "exit code {}\n{}{}", self.code, self.stdout, self.stderr)
    }
}

impl Outcome {
    /// Returns stdout, with one space between the cells of a table.
    #[track_caller]
    pub fn expect(&self, code: i32) -> String {
        assert_eq!(self.code, code, "{self:?}");
        let lines = self
            .stdout
            .lines()
            .map(|line| Vec::from_iter(line.split_whitespace()).join(" "));
        Vec::from_iter(lines).join("\n")
    }
}

/// kubectl as the administrator, with the plugin on its `PATH`. It becomes the plugin, so a kill reaches that.
pub fn command(arguments: &str) -> Command {
    let programs = Path::new(env!("CARGO_BIN_EXE_flexor")).parent().unwrap();
    let mut command = Command::new("kubectl");
    command
        .args(arguments.split(' '))
        .env(
            "PATH",
            format!("{}:{}", programs.display(), std::env::var("PATH").unwrap()),
        )
        .env("KUBECONFIG", lab_folder().join("admin.conf"));
    command
}

pub fn with_plugin(arguments: &str) -> Outcome {
    let output = command(arguments).output().unwrap();
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    Outcome {
        code: output.status.code().unwrap(),
        stdout,
        stderr,
    }
}

impl Case {
    /// Returns a function that runs the plugin in the test's namespace, with no rights but `flexor-view`.
    pub fn viewer(&self) -> impl Fn(&str) -> Outcome {
        let role = json!({"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "flexor-view"});
        self.create(
            "ClusterRoleBinding",
            &self.name,
            json!({"roleRef": role, "subjects": [{"kind": "User", "name": self.name}]}),
        );
        super::becomes(
            || with_plugin(&format!("auth can-i create flexqueries --as {}", self.name)).code,
            0,
        );
        |arguments| {
            with_plugin(&format!(
                "flexor {arguments} -n {0} --as {0} --answer-timeout 2m",
                self.name
            ))
        }
    }
}
