//! The attributes of live volumes that need no container: templates, and updates spread over time.

use serde_json::json;

use super::{
    kubelet::live,
    live_volumes::{app_and_db, set_map, set_secret},
    pod::private_cluster,
    waiting::assert_has,
};

#[test]
fn templates_follow_their_inputs_and_a_broken_one_keeps_its_output() {
    let cluster = private_cluster();
    let volumes = app_and_db(&cluster, json!({"render": ".tmpl"}));
    set_map(
        &cluster,
        json!({"app.conf.tmpl": "{{ .Other }} pw={{ file \"password\" | trim | json }}"}),
    );
    let pod = cluster.run("user", &volumes);
    assert_eq!(
        pod.exec("cd config; echo *; cat app.conf"),
        "app.conf color password\n{{ .Other }} pw=\"first\""
    );
    set_secret(&cluster, "password", "{{ file \"color\" }}\n");
    let rendered = r#"{{ .Other }} pw="{{ file \"color\" }}""#;
    pod.shows("config/app.conf", rendered);

    set_map(
        &cluster,
        json!({"color": "green", "app.conf.tmpl": "{{ file \"password\" }}\n{{ file \"password\" | rot13 }}"}),
    );
    assert_has(
        &pod.event("TemplateBroken"),
        "\"app.conf.tmpl\", line 2: a filter is unknown",
    );
    pod.shows("config/color config/app.conf", &format!("green{rendered}"));
}

#[test]
fn spread_seconds_gives_each_pod_its_own_moment() {
    let cluster = private_cluster();
    let quick = app_and_db(&cluster, json!({"spreadSeconds": "6"}));
    let slow = live(
        "config",
        "configMap",
        json!({"name": "app"}),
        json!({"spreadSeconds": "86400"}),
    );
    let run = |(n, volumes)| {
        cluster
            .launch_with(n % 2, &format!("p{n}"), volumes, json!({}))
            .running()
    };
    let pods = Vec::from_iter(
        [&quick[..], &quick, &slow, &slow, &slow]
            .into_iter()
            .enumerate()
            .map(run),
    );
    set_map(&cluster, json!({"color": "green"}));
    pods[..2]
        .iter()
        .for_each(|pod| pod.shows("config/color", "green"));
    // This fails only if all three pods get a delay within the first minutes of the 24-hour spread.
    assert!(
        pods[2..]
            .iter()
            .any(|pod| pod.read("config/color") == "red")
    );
}
