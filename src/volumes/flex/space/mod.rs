//! How much room this node has for volumes, and how much each volume takes.

pub mod capacity;
pub mod reserved;
pub mod usage;
