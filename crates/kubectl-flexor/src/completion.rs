//! Completes a command line for the shell. kubectl passes the words so far, and the last may be empty.

use std::time::Duration;

use clap::{Arg, Command, CommandFactory, FromArgMatches};
use flexor_api::{FlexDriver, FlexNode};
use k8s_openapi::api::core::v1::{Namespace, PersistentVolumeClaim, Pod};
use kube::ResourceExt;

use crate::{
    cli::Arguments,
    cluster::{Cluster, Connection, Kind},
    error::Error,
    output::line,
};

/// The shell waits meanwhile.
const TIMEOUT: Duration = Duration::from_secs(5);
/// The last line tells kubectl whether the shell may offer files, and add a space.
const WITH_FILES: &str = ":0";
const WITHOUT_FILES: &str = ":4";
const WITHOUT_FILES_OR_SPACE: &str = ":6";

pub async fn print(words: &[String]) -> Result<(), Error> {
    let (last, earlier) = words
        .split_last()
        .map_or(("", words), |(last, earlier)| (last, earlier));
    let mut root = Arguments::command();
    root.build();
    let Position {
        command,
        argument,
        typed,
    } = locate(&root, earlier, last);
    let id = argument.map_or("", |argument| argument.get_id().as_str());
    let mut candidates = match argument {
        None if typed.starts_with('-') => (command.get_arguments())
            .filter_map(|own| Some(format!("--{}", own.get_long()?)))
            .collect(),
        None => (command.get_subcommands())
            .map(|own| own.get_name().to_owned())
            .collect(),
        Some(_) if id == "object" => vec!["configmap/".to_owned(), "secret/".to_owned()],
        Some(argument) if argument.get_possible_values().is_empty() => {
            let found = tokio::time::timeout(TIMEOUT, names(id, earlier)).await;
            found.ok().flatten().unwrap_or_default()
        }
        Some(argument) => (argument.get_possible_values().iter())
            .map(|value| value.get_name().to_owned())
            .collect(),
    };
    candidates.retain(|own: &String| own.to_lowercase().starts_with(&typed.to_lowercase()));
    candidates.iter().try_for_each(|own| line(own))?;
    line(match id {
        "kubeconfig" => WITH_FILES,
        "object" => WITHOUT_FILES_OR_SPACE,
        _ => WITHOUT_FILES,
    })
}

struct Position<'a> {
    command: &'a Command,
    /// The flag or the positional argument whose value is being typed.
    argument: Option<&'a Arg>,
    typed: &'a str,
}

fn flag<'a>(command: &'a Command, word: &str) -> Option<&'a Arg> {
    let is_named = |own: &&Arg| {
        own.get_long()
            .is_some_and(|long| word == format!("--{long}"))
            || own
                .get_short()
                .is_some_and(|short| word == format!("-{short}"))
    };
    command
        .get_arguments()
        .find(is_named)
        .filter(|own| own.get_action().takes_values())
}

fn locate<'a>(root: &'a Command, earlier: &[String], last: &'a str) -> Position<'a> {
    let (mut command, mut open_flag, mut positionals) = (root, None, 0);
    for word in earlier {
        if open_flag.take().is_some() {
            continue;
        }
        match command.find_subcommand(word) {
            Some(inner) => command = inner,
            None if word.starts_with('-') => {
                open_flag = flag(command, word).filter(|own| !own.is_require_equals_set())
            }
            None => positionals += 1,
        }
    }
    let (argument, typed) = match last.split_once('=').filter(|_| last.starts_with('-')) {
        Some((name, value)) => (flag(command, name), value),
        None if last.starts_with('-') => (None, last),
        None => (
            open_flag.or(command.get_positionals().nth(positionals)),
            last,
        ),
    };
    Position {
        command,
        argument,
        typed,
    }
}

/// Returns the names in the cluster that the argument can have.
async fn names(argument: &str, earlier: &[String]) -> Option<Vec<String>> {
    async fn of<K: Kind>(cluster: &Cluster, namespace: Option<&str>) -> Option<Vec<String>> {
        Some(
            cluster
                .list::<K>(namespace)
                .await
                .ok()?
                .iter()
                .map(ResourceExt::name_any)
                .collect(),
        )
    }
    let words = ["kubectl-flexor"]
        .into_iter()
        .chain(earlier.iter().map(String::as_str));
    // A flag at the end has no value yet.
    let whole = words.chain(
        earlier
            .last()
            .filter(|word| word.starts_with('-') && !word.contains('='))
            .map(|_| ""),
    );
    let matches = Arguments::command()
        .ignore_errors(true)
        .try_get_matches_from(whole)
        .ok()?;
    let cluster = Cluster::connect(&Connection::from_arg_matches(&matches).ok()?)
        .await
        .ok()?;
    match argument {
        "namespace" => of::<Namespace>(&cluster, None).await,
        "node" | "to" => of::<FlexNode>(&cluster, None).await,
        "driver" | "flexdriver" => of::<FlexDriver>(&cluster, None).await,
        "claims" => {
            let names = of::<PersistentVolumeClaim>(&cluster, Some(&cluster.namespace)).await?;
            Some(names.iter().map(|name| format!("pvc/{name}")).collect())
        }
        "pod" => of::<Pod>(&cluster, Some(&cluster.namespace)).await,
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_word_that_is_being_typed_is_placed() {
        let mut root = Arguments::command();
        root.build();
        for (text, expected) in [
            ("", "kubectl-flexor  "),
            ("-n logs rollout un", "rollout  un"),
            ("rollout undo --dry-run sh", "undo flexdriver sh"),
            ("volumes -A --state ", "volumes state "),
            ("volumes --state=br", "volumes state br"),
            ("logs -n shop web ", "logs volume "),
            ("logs --con", "logs  --con"),
        ] {
            let mut words = Vec::from_iter(text.split(' ').map(str::to_owned));
            let last = words.pop().unwrap();
            let Position {
                command,
                argument,
                typed,
            } = locate(&root, &words, &last);
            assert_eq!(
                format!(
                    "{} {} {typed}",
                    command.get_name(),
                    argument.map_or("", |own| own.get_id().as_str())
                ),
                expected
            );
        }
    }
}
