//! Runs the commands of the manual exactly as they are written.

#[allow(dead_code, reason = "shared with the tests of the manual's text")]
#[path = "../../docs/markdown.rs"]
mod markdown;

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use super::{Case, becomes, kubectl, repository};

/// A user's shell. It has Flexor's programs, and its `kubectl` works in the test's namespace.
pub struct Shell {
    kubeconfig: tempfile::NamedTempFile,
    folder: PathBuf,
}

impl Case {
    pub fn shell(&self) -> Shell {
        let shell = Shell {
            kubeconfig: tempfile::NamedTempFile::new().unwrap(),
            folder: repository(),
        };
        fs::write(&shell.kubeconfig, kubectl("config view --raw --flatten")).unwrap();
        let command = format!(
            "kubectl config set-context --current --namespace {}",
            self.name
        );
        shell.run(&command).unwrap();
        shell
    }
}

impl Shell {
    pub fn in_folder(self, folder: &Path) -> Self {
        Self {
            folder: folder.to_owned(),
            ..self
        }
    }

    /// Returns all output of the script, as an error if the script fails.
    pub fn run(&self, script: &str) -> Result<String, String> {
        let programs = Path::new(env!("CARGO_BIN_EXE_flexor")).parent().unwrap();
        let path = format!("{}:{}", programs.display(), std::env::var("PATH").unwrap());
        let output = Command::new("sh")
            .args(["-ec", script])
            .env("PATH", path)
            .env("KUBECONFIG", self.kubeconfig.path())
            .current_dir(&self.folder)
            .output()
            .unwrap();
        let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        match output.status.success() {
            true => Ok(text),
            false => Err(text),
        }
    }

    /// Runs the page's `sh` block with this index, after shell assignments such as `NODE=node1`.
    #[track_caller]
    pub fn run_block(&self, page: &str, index: usize, assignments: &str) -> String {
        let block = &blocks(page, "sh")[index];
        self.run(&format!("{assignments}\n{block}")).unwrap()
    }

    /// Runs each `$` line in the page's `console` blocks. Its output must have the lines below it.
    #[track_caller]
    pub fn run_console(&self, page: &str) {
        let session = format!("\n{}", blocks(page, "console").concat());
        assert!(session.starts_with("\n$ "), "{page} has no commands");
        for step in session.split("\n$ ").skip(1) {
            let (command, expected) = step.split_once('\n').unwrap_or((step, ""));
            // A person is slow enough for the cluster to catch up between steps. This test is not, so it
            // repeats the command.
            let failure = || match self.run(command) {
                Ok(output) if shows(&output, expected) => None,
                outcome => Some((command, outcome)),
            };
            becomes(failure, None);
        }
    }
}

fn blocks(page: &str, language: &str) -> Vec<String> {
    let (blocks, _) = markdown::split(&fs::read_to_string(repository().join(page)).unwrap());
    let own = blocks
        .into_iter()
        .filter(|block| block.language == language);
    own.map(|block| block.text).collect()
}

/// Whether the output has each expected line, with any spacing. `...` stands for any text, and so does a
/// word that differs in each run.
fn shows(output: &str, expected: &str) -> bool {
    let output = Vec::from_iter(output.split_whitespace()).join(" ");
    expected.lines().all(|line| {
        let words = line.split_whitespace();
        let pattern = Vec::from_iter(words.map(|word| if varies(word) { "..." } else { word }));
        let pattern = pattern.join(" ");
        let mut parts = pattern.split("...").map(str::trim);
        let rest = parts.try_fold(&*output, |rest, part| Some(rest.split_once(part)?.1));
        rest.is_some()
    })
}

/// Whether the word has a UID or a revision in it, or is an age.
fn varies(word: &str) -> bool {
    let mut hex_runs = word.split(|letter: char| !letter.is_ascii_hexdigit());
    let is_age = (word.strip_suffix('s')).is_some_and(|seconds| seconds.parse::<u8>().is_ok());
    is_age || hex_runs.any(|run| run.len() >= 12)
}
