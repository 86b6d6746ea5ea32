//! Chooses the protocol in which a driver is called.

use super::{
    commands::ShellCommands,
    driver::{Driver, Settings},
    flex::FlexExecutable,
};

pub fn open(settings: Settings) -> Box<dyn Driver> {
    match settings.program.commands.are_a_driver() {
        true => Box::new(ShellCommands(settings)),
        false => Box::new(FlexExecutable(settings)),
    }
}
