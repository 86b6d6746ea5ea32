//! Implements `flexor volumes`, which asks the agent for this node's volumes and prints them.

use std::{
    io::{self, Write},
    process::ExitCode,
};

use anyhow::Context;
use flexor_api::format_age;
use serde_json::{Value, json};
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
        Format::Json => writeln!(
            io::stdout(),
            "{:#}",
            Value::from_iter(entries.iter().map(to_json))
        )?,
        Format::Text if entries.is_empty() => eprintln!("No volumes on this node."),
        Format::Text => write_table(io::stdout(), &entries)?,
    }
    Ok(ExitCode::SUCCESS)
}

/// Scripts read these fields, so they are a stable interface.
fn to_json(entry: &Entry) -> Value {
    json!({
        "pod": entry.pod_id(), "volume": entry.volume, "type": entry.kind, "driver": entry.driver, "revision": entry.revision,
        "state": entry.state, "target": entry.target.to_string_lossy(), "call": entry.call, "lastError": entry.last_error,
    })
}

pub fn ask_agent(request: &AdminRequest, command: &str) -> anyhow::Result<Vec<Entry>> {
    let answer = admin_socket::send(request).with_context(|| {
        format!(
            "no agent answers here. Run this in the pod of the node's agent, in Flexor's namespace: \
             kubectl exec -n NAMESPACE POD -- flexor {command}"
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
    for entry in entries.iter().map(|entry| entry.report.clone()) {
        let cells = [
            Some(entry.namespace),
            Some(if entry.pod.is_empty() {
                entry.pod_uid
            } else {
                entry.pod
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
    use super::*;

    #[test]
    fn each_volume_is_one_aligned_line_even_if_its_error_has_control_characters() {
        let entries = json!([
            {"podUid": "u-1", "volume": "config", "type": "Live", "state": "Ready"},
            {
                "namespace": "shop", "pod": "web", "volume": "data", "type": "Flex",
                "driver": "a/b", "revision": "1f", "state": "Mounting", "call": {"text": "mount", "ageSeconds": 61},
                "lastError": {"text": "no\n\tluck\u{1b}[2J", "ageSeconds": 7200},
            },
        ]);
        let mut table = vec![];
        let reports: Vec<_> = serde_json::from_value(entries).unwrap();
        let entries = Vec::from_iter(reports.into_iter().map(|report| Entry {
            report,
            ..Entry::default()
        }));
        write_table(&mut table, &entries).unwrap();
        let expected = "\
NAMESPACE   POD   VOLUME   TYPE   DRIVER   REVISION   STATE      CALL          LAST ERROR
-           u-1   config   Live   -        -          Ready      -             -
shop        web   data     Flex   a/b      1f         Mounting   mount (61s)   2h ago: no  luck [2J
";
        assert_eq!(String::from_utf8(table).unwrap(), expected);
    }
}
