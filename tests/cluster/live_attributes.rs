//! Tests the features that live volumes add to the kubelet's volumes: file owners, in-place
//! updates and signals.

use crate::{harness::*, live::app_and_db};

/// Returns a self-signed certificate for this name, and its key.
pub fn certificate(name: &str) -> (String, String) {
    let both = lab(&[
        "run",
        "openssl",
        "req",
        "-x509",
        "-newkey",
        "ed25519",
        "-nodes",
        "-keyout",
        "-",
        "-subj",
        &format!("/CN={name}"),
    ]);
    let (key, certificate) = both.split_at(both.find("-----BEGIN CERTIFICATE").unwrap());
    (format!("{certificate}\n"), key.to_owned())
}

/// Returns a container that prints a line for each SIGHUP.
pub fn listener(case: &Case, name: &str, volumes: &[Value]) -> Value {
    let listen =
        "trap 'echo HUP' HUP; trap exit TERM; echo up; sleep 9999 & while :; do wait; done";
    merged(
        case.container(volumes),
        json!({"name": name, "command": ["sh", "-c", listen]}),
    )
}

#[test]
fn default_user_gives_a_private_key_its_owner() {
    let case = Case::new("owner");
    case.secret("key", json!({"id": "private"}));
    let volumes = live(
        "ssh",
        "secret",
        json!({"secretName": "key", "defaultMode": 0o400}),
        json!({"defaultUser": "1000"}),
    );
    let pod = case
        .launch(
            "user",
            NODE1,
            &volumes,
            json!({"spec": {"securityContext": {"runAsUser": 1000, "fsGroup": 2000}}}),
        )
        .running();
    case.edit("Secret", "key", json!({"id": "rotated"}));
    pod.shows("/ssh/id", "rotated");
    assert_eq!(pod.exec("stat -Lc '%a %u' /ssh/id"), "400 1000");
}

#[test]
fn an_in_place_update_reaches_a_sub_path_mount() {
    let case = Case::new("in-place");
    let volumes = app_and_db(&case, json!({"update": "in-place"}));
    let mounts = json!([{"name": "config", "mountPath": "/config"}, {"name": "config", "mountPath": "/etc/color", "subPath": "color"}]);
    let container = merged(case.container(&[]), json!({"volumeMounts": mounts}));
    let pod = case
        .launch(
            "user",
            NODE2,
            &volumes,
            json!({"spec": {"containers": [container]}}),
        )
        .running();
    for color in ["a much longer value", "x"] {
        case.edit("ConfigMap", "app", json!({"color": color, "added": color}));
        pod.shows("/etc/color /config/added", &color.repeat(2));
    }
    assert_eq!(
        (
            pod.exec("ls -A /config").as_str(),
            pod.count_events("SubPathNotLive")
        ),
        ("added\ncolor\npassword", 0)
    );
}

#[test]
fn nginx_picks_up_a_rotated_certificate() {
    let case = Case::new("nginx");
    let pair = |name| {
        let (certificate, key) = certificate(name);
        json!({"tls.crt": certificate, "tls.key": key})
    };
    case.secret("tls", pair("first"));
    let server = "server { listen 8443 ssl; ssl_protocols TLSv1.3; ssl_certificate /tls/tls.crt; ssl_certificate_key /tls/tls.key; }";
    let start = format!(
        "echo 'events {{}} http {{ {server} }}' >/tmp/conf; exec nginx -c /tmp/conf -g 'daemon off;'"
    );
    let volumes = live(
        "tls",
        "secret",
        json!({"secretName": "tls"}),
        json!({"signal": "SIGHUP"}),
    );
    let container = merged(
        case.container(&volumes),
        json!({"image": "lab.local/nginx:1", "command": ["sh", "-c", start]}),
    );
    let pod = case
        .launch(
            "web",
            NODE2,
            &volumes,
            json!({"spec": {"hostNetwork": false, "containers": [container]}}),
        )
        .running();
    let address = text(&pod.get()["status"]["podIP"]);
    let served = || {
        NODE2.try_run(&format!("openssl s_client -connect {address}:8443 </dev/null 2>/dev/null | sed -n 's/^subject=CN *= *//p'"))
    };
    becomes(served, Ok("first".to_owned()));
    case.edit("Secret", "tls", pair("second"));
    becomes(served, Ok("second".to_owned()));
    assert_has(
        &pod.event("Signalled"),
        "Sent SIGHUP to the container \"main\"",
    );
}

#[test]
fn only_the_right_containers_are_signalled_and_once() {
    let case = Case::new("signal");
    let volumes = app_and_db(&case, json!({"signal": "HUP"}));
    let no_handler = merged(case.container(&volumes), json!({"name": "deaf"}));
    let containers = [
        listener(&case, "a", &volumes),
        listener(&case, "b", &volumes),
        listener(&case, "unrelated", &[]),
        no_handler,
    ];
    let all = case.launch(
        "all",
        NODE1,
        &volumes,
        json!({"spec": {"containers": containers}}),
    );
    // In the host's PID namespace, PID 1 is the node's init process and not the container's.
    let volumes = live(
        "config",
        "configMap",
        json!({"name": "app"}),
        json!({"signal": "HUP", "signalContainer": "chosen"}),
    );
    let containers = [
        listener(&case, "a", &volumes),
        listener(&case, "chosen", &[]),
    ];
    let one = case.launch(
        "one",
        NODE2,
        &volumes,
        json!({"spec": {"hostPID": true, "containers": containers}}),
    );
    let (all, one) = (all.running(), one.running());
    let log_line_counts = || {
        [
            all.logs("a"),
            all.logs("b"),
            all.logs("unrelated"),
            one.logs("a"),
            one.logs("chosen"),
        ]
        .map(|log| log.lines().count())
    };
    becomes(log_line_counts, [1; 5]);

    case.patch(
        "ConfigMap",
        "app",
        json!({"metadata": {"labels": {"only": "metadata"}}}),
    );
    case.edit("ConfigMap", "app", json!({"color": "green"}));
    assert_has(&all.event("SignalNotHandled"), "\"deaf\"");
    becomes(log_line_counts, [2, 2, 1, 1, 2]);
    case.edit("ConfigMap", "app", json!({"color": "blue"}));
    becomes(
        || {
            (
                log_line_counts(),
                all.count_events("Signalled"),
                one.count_events("Signalled"),
            )
        },
        ([3, 3, 1, 1, 3], 4, 2),
    );
}

#[test]
fn a_container_with_no_handler_survives_in_a_shared_process_namespace() {
    let case = Case::new("shared-pids");
    let volumes = app_and_db(&case, json!({"signal": "HUP"}));
    let containers = [
        case.container(&volumes),
        listener(&case, "listener", &volumes),
    ];
    let spec =
        json!({"shareProcessNamespace": true, "restartPolicy": "Never", "containers": containers});
    let pod = case
        .launch("user", NODE1, &volumes, json!({"spec": spec}))
        .running();
    becomes(|| pod.logs("listener"), "up\n");
    case.edit("ConfigMap", "app", json!({"color": "green"}));
    assert_has(&pod.event("SignalNotHandled"), "\"main\"");
    becomes(|| pod.logs("listener"), "up\nHUP\n");
    assert_eq!(pod.exec("cat /config/color"), "green");
}
