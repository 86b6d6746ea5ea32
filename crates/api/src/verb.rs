//! The table of the verbs that a driver's `commands` may have. The CRD's rules about verbs follow from it.

/// Whether a FlexVolume driver may have the verb as a command. It may if its protocol has no such call.
#[derive(Clone, Copy, PartialEq)]
enum Source {
    Allowed,
    Refused,
}

/// Another verb that a driver must have, and the message for a driver that lacks it.
pub type Need = (Verb, &'static str);

macro_rules! verbs {
    ($($verb:ident, $name:literal, $source:ident, $need:expr;)*) => {
        #[derive(Clone, Copy, Debug, PartialEq)]
        pub enum Verb {
            $($verb),*
        }

        impl Verb {
            pub const ALL: &[Self] = &[$(Self::$verb),*];

            fn row(self) -> (&'static str, Source, Option<Need>) {
                match self {
                    $(Self::$verb => ($name, Source::$source, $need)),*
                }
            }
        }
    };
}

verbs! {
    Probe,     "probe",     Refused, None;
    Mount,     "mount",     Refused, None;
    Unmount,   "unmount",   Refused, None;
    Attach,    "attach",    Refused, None;
    Detach,    "detach",    Refused, Some((Verb::Attach,
        "commands.detach would never run without commands.attach: add attach, or use unmount"));
    Expand,    "expand",    Refused, None;
    Provision, "provision", Allowed, Some((Verb::Delete,
        "commands.provision needs commands.delete, which also cleans up after a failed provision: add it"));
    Clone,     "clone",     Allowed, Some((Verb::Provision,
        "commands.clone would have nothing to copy without commands.provision: add it"));
    Delete,    "delete",    Allowed, None;
    Capacity,  "capacity",  Allowed, Some((Verb::Provision,
        "commands.capacity says what commands.provision could make: add that"));
    Refresh,   "refresh",   Allowed, None;
}

impl Verb {
    pub fn name(self) -> &'static str {
        self.row().0
    }

    pub fn need(self) -> Option<Need> {
        self.row().2
    }

    /// The verbs that a FlexVolume driver may have as commands.
    pub fn beside_a_source() -> Vec<Self> {
        let all = Self::ALL.iter().copied();
        all.filter(|verb| verb.row().1 == Source::Allowed).collect()
    }
}
