//! This module implements drivers that are made of shell commands.

pub mod output;
mod shell;
mod variables;

pub use self::{
    shell::{SYNTAX_CHECK, ShellCommands, with_provisioning},
    variables::of_options as option_variables,
};
