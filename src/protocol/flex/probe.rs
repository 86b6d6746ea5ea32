//! Checks whether a driver can run on this node. It first inspects the executable and the node, and
//! then calls `init`.

use std::path::{Path, PathBuf};

use crate::{
    host::{architecture, mount, runner::Runner},
    protocol::{
        call::{Answer, Call, CallError, Fault},
        driver::Driver,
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
        "the driver's interpreter {0} is not on the node: install it there, or name another in the #! line"
    )]
    InterpreterMissing(String),
    #[error(
        "the binary's dynamic loader (its ELF interpreter) is not on the node: link it statically"
    )]
    LoaderMissing,
    #[error(
        "the binary is for another architecture ({built_for}) than the node's ({node}): build it for {node}, or \
             narrow nodeSelector by kubernetes.io/arch"
    )]
    WrongArchitecture {
        built_for: String,
        node: &'static str,
    },
    #[error("the node lacks the required command {}: install it there, or narrow nodeSelector", .0.join(", "))]
    CommandsMissing(Vec<String>),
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
            Self::InterpreterMissing(_) | Self::LoaderMissing => "InterpreterMissing",
            Self::WrongArchitecture { .. } => "WrongArchitecture",
            Self::CommandsMissing(_) => "RequiredCommandMissing",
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

/// `content` holds the bytes of the driver's executable. Returns the reply to `init`.
pub async fn probe(
    driver: &dyn Driver,
    content: &[u8],
    requires: &[String],
) -> Result<Answer, ProbeError> {
    let (executable, runner) = (&driver.settings().executable, &driver.settings().runner);
    inspect(content, runner)?;
    let missing: Vec<String> = requires
        .iter()
        .filter(|command| !runner.finds(command))
        .cloned()
        .collect();
    if !missing.is_empty() {
        return Err(ProbeError::CommandsMissing(missing));
    }
    if mount::is_noexec(executable) {
        return Err(ProbeError::NoExec(
            executable.parent().unwrap_or(executable).to_owned(),
        ));
    }
    let is_script = content.starts_with(b"#!");
    match driver.call(Call::Probe).await {
        Ok(answer) => answer.ok_or(ProbeError::InitUnsupported),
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
            ) => ProbeError::LoaderMissing,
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
        Some(command) => Err(ProbeError::InterpreterMissing(command.to_owned())),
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
