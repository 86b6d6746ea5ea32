//! Prints tables, JSON and YAML. Text from the cluster never reaches the terminal with control characters.

use std::io::{self, Write};

use serde::Serialize;
use tabwriter::TabWriter;

use crate::error::Error;

#[derive(clap::Args)]
#[command(next_help_heading = "Output")]
pub struct Printer {
    /// The form of the output [default: text]
    #[arg(
        long,
        short,
        global = true,
        value_enum,
        ignore_case = true,
        value_name = "FORM"
    )]
    output: Option<Form>,
    /// Print a table without its first line
    #[arg(long, global = true)]
    no_headers: bool,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Form {
    Json,
    Yaml,
    /// A table with more columns, and with whole errors
    Wide,
}

impl Printer {
    pub fn is_wide(&self) -> bool {
        self.output == Some(Form::Wide)
    }

    /// Prints the value if JSON or YAML was asked for, and otherwise calls `as_text`.
    pub fn print(
        &self,
        value: &impl Serialize,
        as_text: impl FnOnce() -> Result<(), Error>,
    ) -> Result<(), Error> {
        let text = match self.output {
            Some(Form::Json) => serde_json::to_string_pretty(value)?,
            Some(Form::Yaml) => serde_saphyr::to_string(value).map_err(io::Error::other)?,
            Some(Form::Wide) | None => return as_text(),
        };
        Ok(writeln!(io::stdout(), "{}", text.trim_end())?)
    }

    /// Prints a line of progress, unless that would spoil JSON or YAML.
    pub fn progress(&self, text: &str) -> Result<(), Error> {
        match self.output {
            Some(Form::Json | Form::Yaml) => Ok(()),
            Some(Form::Wide) | None => line(text),
        }
    }

    /// Each column has its title, and whether it is shown.
    pub fn table_of<const N: usize>(
        &self,
        columns: [(&str, bool); N],
        rows: impl Iterator<Item = [String; N]>,
    ) -> Result<(), Error> {
        let header = Vec::from_iter(columns.iter().filter(|own| own.1).map(|own| own.0));
        let shown = |row: [String; N]| {
            let cells = row.into_iter().zip(columns);
            cells
                .filter_map(|(cell, (_, is_shown))| is_shown.then_some(cell))
                .collect()
        };
        self.table(&header, rows.map(shown))
    }

    pub fn table(
        &self,
        header: &[&str],
        rows: impl IntoIterator<Item = Vec<String>>,
    ) -> Result<(), Error> {
        let mut table = TabWriter::new(io::stdout()).padding(3);
        if !self.no_headers {
            writeln!(table, "{}", header.join("\t"))?;
        }
        for row in rows {
            let cell = |text: &String| {
                if text.is_empty() {
                    "<none>".to_owned()
                } else {
                    printable(text)
                }
            };
            writeln!(table, "{}", Vec::from_iter(row.iter().map(cell)).join("\t"))?;
        }
        Ok(table.flush()?)
    }
}

pub fn printable(text: &str) -> String {
    text.replace(char::is_control, " ")
}

pub fn line(text: &str) -> Result<(), Error> {
    Ok(writeln!(io::stdout(), "{}", printable(text))?)
}

pub fn warn(text: &str) {
    eprintln!("Warning: {}", printable(text));
}
