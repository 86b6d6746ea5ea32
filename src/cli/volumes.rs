//! Implements `flexor volumes`, which asks the agent for this node's volumes and prints them.

use std::{
    io::{self, Write},
    process::ExitCode,
};

use anyhow::Context;
use flexor_api::format_age;
use tabwriter::TabWriter;

use super::Format;
use crate::{
    agent::admin_socket::{self, AdminRequest},
    volumes::table::entry::Entry,
};

#[derive(clap::Args)]
pub struct Arguments {
    /// The form of the list
    #[arg(long, short, value_enum, ignore_case = true, default_value_t = Format::Text)]
    output: Format,
}

pub fn run(arguments: &Arguments) -> anyhow::Result<ExitCode> {
    let entries = ask_agent(&AdminRequest::List, "volumes")?;
    match arguments.output {
        Format::Json => writeln!(io::stdout(), "{}", serde_json::to_string_pretty(&entries)?)?,
        Format::Text if entries.is_empty() => eprintln!("No volumes on this node."),
        Format::Text => write_table(io::stdout(), &entries)?,
    }
    Ok(ExitCode::SUCCESS)
}

pub fn ask_agent(request: &AdminRequest, command: &str) -> anyhow::Result<Vec<Entry>> {
    let answer = admin_socket::send(request).with_context(|| {
        format!(
            "no agent answers here. Run this in the pod of the node's agent: \
             kubectl exec -n flexor-system POD -- flexor {command}"
        )
    })?;
    // The error may quote a driver's message, which must not send control characters to the
    // terminal.
    answer.map_err(|refusal| anyhow::anyhow!(refusal.replace(char::is_control, " ")))
}

fn write_table(output: impl Write, entries: &[Entry]) -> io::Result<()> {
    let mut table = TabWriter::new(output).padding(3);
    writeln!(
        table,
        "NAMESPACE\tPOD\tVOLUME\tTYPE\tDRIVER\tREVISION\tSTATE\tCALL\tLAST ERROR"
    )?;
    for entry in entries.iter().cloned() {
        let cells = [
            Some(entry.pod.namespace),
            Some(if entry.pod.name.is_empty() {
                entry.pod.uid
            } else {
                entry.pod.name
            }),
            Some(entry.volume),
            Some(format!("{:?}", entry.kind)),
            entry.driver,
            entry.revision,
            Some(format!("{:?}", entry.state)),
            entry
                .call
                .map(|call| format!("{} ({})", call.text, format_age(call.age_seconds))),
            entry
                .last_error
                .map(|error| format!("{} ago: {}", format_age(error.age_seconds), error.text)),
        ];
        // A cell may hold a driver's message or a tenant's key. Control characters in it must not
        // break the table or reach the terminal.
        let cells = cells.map(|cell| cell.filter(|text| !text.is_empty()).unwrap_or("-".into()));
        writeln!(
            table,
            "{}",
            cells
                .map(|cell| cell.replace(char::is_control, " "))
                .join("\t")
        )?;
    }
    table.flush()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn each_volume_is_one_aligned_line_even_if_its_error_has_control_characters() {
        let entries = json!([
            {"pod": {"namespace": "", "name": "", "uid": "u-1"}, "volume": "config", "type": "Live", "state": "Ready", "target": "/"},
            {
                "pod": {"namespace": "shop", "name": "web", "uid": "u-2"}, "volume": "data", "type": "Flex", "target": "/",
                "driver": "a/b", "revision": "1f", "state": "Mounting", "call": {"text": "mount", "ageSeconds": 61},
                "lastError": {"text": "no\n\tluck\u{1b}[2J", "ageSeconds": 7200},
            },
        ]);
        let mut table = vec![];
        write_table(
            &mut table,
            &serde_json::from_value::<Vec<Entry>>(entries).unwrap(),
        )
        .unwrap();
        let expected = "\
NAMESPACE   POD   VOLUME   TYPE   DRIVER   REVISION   STATE      CALL          LAST ERROR
-           u-1   config   Live   -        -          Ready      -             -
shop        web   data     Flex   a/b      1f         Mounting   mount (61s)   2h ago: no  luck [2J
";
        assert_eq!(String::from_utf8(table).unwrap(), expected);
    }
}
