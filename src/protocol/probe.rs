//! Checks whether a driver can run on this node. It first inspects the executable and the node or the
//! root, and then makes the probe call.

use std::path::{Path, PathBuf};

use crate::{
    host::{architecture, content::Content, exec::runner::Runner, mount},
    protocol::{
        call::{Answer, Call, CallError, Fault},
        commands::SYNTAX_CHECK,
        driver::{Driver, Program},
    },
};

#[derive(Debug, thiserror::Error)]
pub enum ProbeError {
    #[error(
        "the script begins with a byte order mark, which hides its #! line: save it as UTF-8 without a BOM"
    )]
    ByteOrderMark,
    #[error(
        "the script has Windows (CRLF) line ends: convert them to LF, for example with dos2unix"
    )]
    CarriageReturns,
    #[error(
        "the driver is neither an ELF binary nor a script with a shebang: make its very first line #!/bin/sh or the like"
    )]
    NoShebang,
    #[error(
        "the driver's interpreter {0} is not on {1}: install it there, or name another in the #! line"
    )]
    InterpreterMissing(String, &'static str),
    #[error("{0} has no sh, which commands need: set root.image to an image that has one")]
    ShellMissing(&'static str),
    #[error("a command has a syntax error: {0}. Correct it in the FlexDriver")]
    Syntax(String),
    #[error("the root image is for another architecture ({0}) than the node's ({node}): name an image that has {node}, or \
             narrow nodeSelector by kubernetes.io/arch", node = architecture())]
    RootArchitecture(String),
    #[error(transparent)]
    Command(CallError),
    #[error("the binary's dynamic loader (its ELF interpreter) is not on {0}: link it statically")]
    LoaderMissing(&'static str),
    #[error(
        "the binary is for another architecture ({built_for}) than the node's ({node}): build it for {node}, or \
             narrow nodeSelector by kubernetes.io/arch"
    )]
    WrongArchitecture {
        built_for: String,
        node: &'static str,
    },
    #[error("{} lacks the required command {}: install it there, or narrow nodeSelector", .1, .0.join(", "))]
    CommandsMissing(Vec<String>, &'static str),
    #[error("{} is on a filesystem mounted noexec: remount it with exec, or move the agent's --state-dir", .0.display())]
    NoExec(PathBuf),
    #[error("the driver answers init with \"Not supported\": it must answer Success")]
    InitUnsupported,
    #[error(
        "the driver answers init with \"capabilities\":null, which would crash the kubelet: leave that key out, or set \
             kubeletPlugin: None"
    )]
    NullCapabilities,
    #[error(transparent)]
    Init(CallError),
}

impl ProbeError {
    pub fn reason(&self) -> &'static str {
        match self {
            Self::ByteOrderMark => "ByteOrderMark",
            Self::CarriageReturns => "CRLFLineEndings",
            Self::NoShebang => "NoShebang",
            Self::InterpreterMissing(..) | Self::LoaderMissing(_) => "InterpreterMissing",
            Self::ShellMissing(_) => "ShellMissing",
            Self::Syntax(_) => "SyntaxError",
            Self::Command(_) => "ProbeFailed",
            Self::WrongArchitecture { .. } | Self::RootArchitecture(_) => "WrongArchitecture",
            Self::CommandsMissing(..) => flexor_api::REQUIRED_COMMAND_MISSING,
            Self::NoExec(_) => "NoExec",
            Self::Init(CallError {
                fault: Fault::TimedOut { .. } | Fault::Overlapped,
                ..
            }) => "InitTimedOut",
            Self::Init(CallError {
                fault: Fault::NoReply { .. } | Fault::Malformed(_),
                ..
            })
            | Self::NullCapabilities => "InitReplyInvalid",
            Self::Init(_) | Self::InitUnsupported => "InitFailed",
        }
    }
}

/// `content` holds the bytes of the driver's executable, if it has one. Returns the probe's answer.
pub async fn probe(
    driver: &dyn Driver,
    content: &[u8],
    requires: &[String],
) -> Result<Answer, ProbeError> {
    let Program {
        executable,
        commands,
        runner,
    } = &driver.settings().program;
    if !commands.are_a_driver() {
        inspect(content, runner)?;
    }
    if !commands.is_empty() && !runner.finds("sh") {
        return Err(ProbeError::ShellMissing(runner.place()));
    }
    let missing: Vec<String> = requires
        .iter()
        .filter(|command| !runner.finds(command))
        .cloned()
        .collect();
    if !missing.is_empty() {
        return Err(ProbeError::CommandsMissing(missing, runner.place()));
    }
    let stored = match commands.are_a_driver() {
        true => runner.has_root().then(|| driver.settings().layout.roots()),
        false => Some(executable.clone()),
    };
    if let Some(stored) = stored.filter(|stored| mount::is_noexec(stored)) {
        return Err(ProbeError::NoExec(
            stored.parent().unwrap_or(&stored).to_owned(),
        ));
    }
    let is_script = content.starts_with(b"#!");
    match driver.call(Call::Probe).await {
        Ok(answer) => answer.ok_or(ProbeError::InitUnsupported),
        Err(_) if let Some(other) = foreign_architecture_of_root(runner) => {
            Err(ProbeError::RootArchitecture(other))
        }
        Err(CallError {
            call,
            fault: Fault::Refused(message),
            ..
        }) if call == SYNTAX_CHECK => Err(ProbeError::Syntax(message)),
        Err(error) if commands.are_a_driver() => Err(ProbeError::Command(error)),
        Err(error) => Err(match (&error.fault, elf_machine(content)) {
            // The architecture is checked only after a failure, because a node may be able to run
            // 32-bit or emulated binaries.
            (
                Fault::NotStarted {
                    errno: Some(libc::ENOEXEC),
                    ..
                },
                Some(machine),
            ) if machine_name(machine) != architecture() => ProbeError::WrongArchitecture {
                built_for: machine_name(machine),
                node: architecture(),
            },
            (
                Fault::NotStarted {
                    errno: Some(libc::ENOENT),
                    ..
                },
                Some(_),
            ) => ProbeError::LoaderMissing(runner.place()),
            // CRLF in the body is checked only after a failure, because a working script may
            // contain data with CRLF line ends.
            (Fault::NoReply { .. }, _)
                if is_script && content.windows(2).any(|pair| pair == b"\r\n") =>
            {
                ProbeError::CarriageReturns
            }
            _ => ProbeError::Init(error),
        }),
    }
}

fn foreign_architecture_of_root(runner: &Runner) -> Option<String> {
    const ELF_HEADER_BYTES: u64 = 64;
    let read = |shell: &Path| Content::File(shell.to_owned()).start(ELF_HEADER_BYTES).ok();
    let header = runner
        .has_root()
        .then(|| runner.with_command("sh", read))??;
    Some(machine_name(elf_machine(&header)?)).filter(|name| name != architecture())
}

fn inspect(content: &[u8], runner: &Runner) -> Result<(), ProbeError> {
    let line = match content {
        [0x7f, b'E', b'L', b'F', ..] => return Ok(()),
        [0xef, 0xbb, 0xbf, ..] | [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => {
            return Err(ProbeError::ByteOrderMark);
        }
        [0xcf, 0xfa, 0xed, 0xfe, ..] | [b'M', b'Z', ..] => {
            return Err(ProbeError::WrongArchitecture {
                built_for: "macOS or Windows".to_owned(),
                node: architecture(),
            });
        }
        [b'#', b'!', rest @ ..] => rest.split(|byte| *byte == b'\n').next().unwrap_or_default(),
        _ => return Err(ProbeError::NoShebang),
    };
    if line.contains(&b'\r') {
        return Err(ProbeError::CarriageReturns);
    }
    let line = String::from_utf8_lossy(line);
    let mut words = line.split_whitespace();
    let interpreter = words.next().ok_or(ProbeError::NoShebang)?;
    let through_env = words
        .next()
        .filter(|word| interpreter.ends_with("/env") && !word.starts_with('-'));
    // The kernel does not search PATH for the interpreter; env does.
    let direct = Path::new("/")
        .join(interpreter)
        .to_string_lossy()
        .into_owned();
    match [Some(&*direct), through_env]
        .into_iter()
        .flatten()
        .find(|command| !runner.finds(command))
    {
        Some(command) => Err(ProbeError::InterpreterMissing(
            command.to_owned(),
            runner.place(),
        )),
        None => Ok(()),
    }
}

fn elf_machine(content: &[u8]) -> Option<u16> {
    let machine = content
        .strip_prefix(b"\x7fELF")
        .and(content.get(18..20))?
        .try_into()
        .ok()?;
    Some(if content[5] == 2 {
        u16::from_be_bytes(machine)
    } else {
        u16::from_le_bytes(machine)
    })
}

fn machine_name(machine: u16) -> String {
    let known = [
        (3, "386"),
        (21, "ppc64le"),
        (22, "s390x"),
        (40, "arm"),
        (62, "amd64"),
        (183, "arm64"),
        (243, "riscv64"),
    ];
    known
        .iter()
        .find(|(id, _)| *id == machine)
        .map_or(format!("ELF machine {machine}"), |(_, name)| {
            (*name).to_owned()
        })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_of_broken_script_reports_its_reason() {
        let runner = Runner::unisolated(Default::default());
        for (content, expected) in [
            (&b"#!/bin/sh\n"[..], None),
            (b"#! /usr/bin/env  sh", None),
            (b"#!/usr/bin/env -S sh -e\n", None),
            (b"#!/bin/sh\r\n", Some("CRLFLineEndings")),
            (b"#!/bin/sh\recho\r", Some("CRLFLineEndings")),
            (b"\xef\xbb\xbf#!/bin/sh\n", Some("ByteOrderMark")),
            (b"\xff\xfe#\0!\0", Some("ByteOrderMark")),
            (b"\n#!/bin/sh\n", Some("NoShebang")),
            (b"#!\n", Some("NoShebang")),
            (b"", Some("NoShebang")),
            (b"#!sh\n", Some("InterpreterMissing")),
            (
                b"#!/usr/bin/env no-such-shell\n",
                Some("InterpreterMissing"),
            ),
            (b"\xcf\xfa\xed\xfe", Some("WrongArchitecture")),
        ] {
            assert_eq!(
                inspect(content, &runner).err().map(|error| error.reason()),
                expected,
                "{content:?}"
            );
        }
    }
}
