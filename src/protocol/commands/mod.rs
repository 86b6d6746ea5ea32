//! This module implements drivers that are made of shell commands.

pub mod output;
mod shell;
mod variables;

pub use self::shell::{SYNTAX_CHECK, ShellCommands};
