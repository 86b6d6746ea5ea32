//! `FLEXOR_SECRETS` follows the Secret, and `refresh` runs.

use std::fs;

use serde_json::json;

use super::{
    cluster::{BIND, Cluster},
    commands::assert_nothing_is_left,
    driver::Driver,
    node::Process,
    pod::{Pod, private_cluster},
    waiting::{assert_has, becomes, until},
};
use crate::{
    protocol::options::Secrets,
    volumes::{request::Plugin, table::entry::State},
};

const MOUNT: &str = r#"mount --bind @HOME@ "$FLEXOR_DIR""#;
const REFRESH: &str = r#"password=$(cat "$FLEXOR_SECRETS/password")
    [ ! -e "$FLEXOR_DIR/refuse" ] || { echo "the server refuses $password"; exit 1; }
    echo "$password$FLEXOR_REFRESH_SECONDS" >>"$FLEXOR_DIR/log""#;

fn install(cluster: &Cluster) -> Driver {
    let commands = json!({"mount": MOUNT, "refresh": REFRESH});
    cluster
        .declare_commands("share", commands, json!({}))
        .ready()
}

fn state(cluster: &Cluster) -> State {
    cluster.nodes[0].volumes.list()[0].state
}

#[test]
fn refresh_runs_once_for_each_real_change_even_while_the_agent_is_away() {
    let mut cluster = private_cluster();
    install(&cluster);
    let pod = Pod::with_login(&cluster, "first", json!({}));
    cluster.api.apply(
        "secrets/shop/login",
        json!({"metadata": {"labels": {"no": "change"}}}),
    );
    pod.set_password("second");
    becomes(|| pod.read("data/log"), "second\n");
    becomes(
        || cluster.nodes[0].run("find run -name needs-refresh || echo changing"),
        "",
    );

    cluster.restart_agent(0);
    cluster.nodes[0].process = Process::new();
    pod.set_password("third");
    cluster.restart_agent(0);
    becomes(|| pod.read("data/log"), "second\nthird\n");
    pod.unpublish(&cluster.nodes[0], Plugin::Flex, "data")
        .unwrap();
    assert_nothing_is_left(&cluster.nodes[0]);
}

#[test]
fn a_failed_refresh_is_reported_redacted_and_retried_after_a_restart_too() {
    let mut cluster = private_cluster();
    let refuse = install(&cluster).home("refuse");
    let pod = Pod::with_login(&cluster, "first-password", json!({}));
    fs::write(&refuse, "").unwrap();
    pod.set_password("second-password");
    assert_has(
        &pod.event("RefreshFailed"),
        "refresh failed: the server refuses [redacted]",
    );
    assert_eq!(state(&cluster), State::Stale);
    cluster.nodes[0].process = Process::new();
    fs::remove_file(refuse).unwrap();
    cluster.restart_agent(0);
    becomes(|| pod.read("data/log"), "second-password\n");
    assert_eq!(state(&cluster), State::Ready);
}

#[test]
fn the_files_follow_with_no_refresh_and_outlast_a_deleted_or_oversized_secret() {
    let cluster = private_cluster();
    cluster
        .declare_commands("share", json!({"mount": MOUNT}), json!({}))
        .ready();
    let pod = Pod::with_login(&cluster, "first", json!({}));
    // grep fails if a file goes while it reads the folder.
    let files = || cluster.nodes[0].run("cd run/mounts/*/secrets; grep -r '' . || echo changing");
    cluster.api.apply(
        "secrets/shop/login",
        json!({"data": {"password": null, "token": "dG9rZW4="}}),
    );
    becomes(files, "./token:token");
    pod.set_password(&"x".repeat(200_000));
    assert_has(&pod.event("ContentRefused"), "name a smaller Secret");
    cluster.delete("secrets/shop/login");
    assert_has(&pod.event("SourceMissing"), "keeps its last secrets");
    assert_eq!(
        (state(&cluster), &*files()),
        (State::Stale, "./token:token")
    );
    pod.set_password("again");
    becomes(
        || (state(&cluster), files()),
        (State::Ready, "./password:again".to_owned()),
    );
}

#[test]
fn a_schedule_is_checked_and_kept() {
    let cluster = private_cluster();
    let driver = install(&cluster);
    let pod = Pod::with_login(
        &cluster,
        "every ",
        json!({"flexor.dev/refresh-seconds": " 10"}),
    );
    driver.edit(json!({"inlineVolumes": {"allowedOptions": []}}));
    for (seconds, cause) in [
        ("9", "at least 10"),
        ("1m", "a whole number"),
        ("-10", "a whole number"),
        ("60", "allowedOptions"),
    ] {
        let attributes =
            json!({"flexor.dev/driver": "example/share", "flexor.dev/refresh-seconds": seconds});
        let publish = || {
            pod.publish(
                &cluster.nodes[0],
                Plugin::Flex,
                "other",
                attributes.clone(),
                Secrets::default(),
            )
        };
        // The edit may not have reached the agent yet.
        let attempt =
            || publish().and_then(|()| pod.unpublish(&cluster.nodes[0], Plugin::Flex, "other"));
        assert_has(&until(attempt, Result::is_err).unwrap_err(), cause);
    }
    until(|| pod.read("data/log"), |log| log.starts_with("every 10\n"));
}

#[test]
fn a_flex_driver_gains_refresh_beside_its_source() {
    let cluster = private_cluster();
    let more = json!({"commands": {"refresh": REFRESH}});
    cluster
        .declare("share", &cluster.script("", BIND), more)
        .ready();
    let pod = Pod::with_login(&cluster, "first", json!({}));
    pod.set_password("second");
    becomes(|| pod.read("data/log"), "second\n");
    pod.unpublish(&cluster.nodes[0], Plugin::Flex, "data")
        .unwrap();
    assert_nothing_is_left(&cluster.nodes[0]);
}

#[test]
fn a_daemon_that_prints_a_new_secret_has_it_redacted() {
    let cluster = private_cluster();
    let mount = r#"bindfs -f @HOME@ "$FLEXOR_DIR" & daemon=$!
        until grep -q second "$FLEXOR_SECRETS/password"; do sleep 0.05; done
        echo "cannot log in with $(cat "$FLEXOR_SECRETS/password")"; kill -KILL $daemon; wait $daemon 2>/dev/null"#;
    cluster
        .declare_commands("share", json!({"mount": mount}), json!({"heal": false}))
        .ready();
    let pod = Pod::with_login(&cluster, "first-password", json!({}));
    pod.set_password("second-one");
    assert_has(&pod.event("VolumeBroken"), "cannot log in with [redacted]");
    assert_eq!(
        cluster.nodes[0].run("grep -rl second-one . | xargs basename -a"),
        "password"
    );
}
