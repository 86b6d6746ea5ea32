//! Tests the drivers in `manifests/drivers`, and their examples.

use std::sync::Mutex;

use axum::response::IntoResponse;
use base64::{Engine, prelude::BASE64_STANDARD};
use http::{StatusCode, header};

use crate::{
    disruptive::Undo,
    harness::{drivers::claimed, servers::*, *},
};

pub fn with_driver(case: Case, driver: &str) -> Case {
    static APPLYING: Mutex<()> = Mutex::new(());
    let _lock = APPLYING.lock();
    kubectl(&format!(
        "apply -k {}/manifests/drivers",
        repository().display()
    ));
    kubectl(&format!(
        "wait --for=condition=Ready --timeout=2m flexdriver/flexor-{driver}"
    ));
    case
}

/// Applies a driver's example with these text replacements. Returns a function that runs commands
/// in the example's pod.
pub fn example(
    case: &Case,
    driver: &str,
    replacements: &[(&str, &str)],
) -> impl Fn(&str) -> String + use<> {
    let example =
        std::fs::read_to_string(repository().join(format!("docs/examples/drivers/{driver}.yaml")))
            .unwrap();
    let prefix = format!("{}-", case.name);
    let own = [("example-", &*prefix)]
        .into_iter()
        .chain(replacements.iter().copied())
        .fold(example, |text, (old, new)| text.replace(old, new));
    for object in own
        .split("---\n")
        .map(|document| serde_saphyr::from_str::<Value>(document).unwrap())
    {
        case.create(
            &text(&object["kind"]),
            &text(&object["metadata"]["name"]),
            object.clone(),
        );
    }
    until(
        || {
            (
                api::condition(&case.get("Pod", driver), "Ready")["status"].take(),
                case.events(driver),
            )
        },
        |(ready, _)| ready == "True",
    );
    let (namespace, pod) = (case.name.clone(), driver.to_owned());
    move |script| {
        lab(&[
            "kubectl", "exec", "-n", &namespace, &pod, "--", "sh", "-c", script,
        ])
    }
}

/// Runs `flexor check` on a node.
pub fn assert_passes_check(driver: &str, options: &str) {
    let folder = repository().join("manifests/drivers");
    for file in [&format!("{driver}.sh"), "common.sh", "drivers.yaml"] {
        let text = std::fs::read_to_string(folder.join(file)).unwrap();
        assert!(!text.contains("${"), "Flux would substitute it");
    }
    assert_has(
        &NODE1.run(&format!(
            "TMPDIR=/run {} check {}/drivers.yaml --driver flexor/{driver} {options}",
            env!("CARGO_BIN_EXE_flexor"),
            folder.display()
        )),
        "passes.",
    );
}

pub fn persistent(case: &Case, name: &str, driver: &str, options: Value, more: Value) -> Value {
    let attributes = merged(
        json!({"flexor.dev/driver": format!("flexor/{driver}")}),
        options,
    );
    claimed("data", &case.claim_with(name, attributes, "320Mi", more))
}

pub fn inline(driver: &str, options: Value) -> Value {
    let attributes = merged(
        json!({"flexor.dev/driver": format!("flexor/{driver}")}),
        options,
    );
    volume(
        "data",
        "csi",
        json!({"driver": "flex.flexor.dev", "volumeAttributes": attributes}),
    )
}

/// Creates a pod for each volume. Checks that the pod gets an event with the expected cause, and
/// leaves nothing behind when it is deleted.
pub fn assert_all_refused(case: &Case, faults: Vec<(Value, &str)>) {
    let launch = |(n, (volume, cause))| {
        (
            case.launch(&format!("bad{n}"), NODE1, &[volume], json!({})),
            cause,
        )
    };
    let pods: Vec<_> = faults.into_iter().enumerate().map(launch).collect();
    for (pod, cause) in &pods {
        pod.event(cause);
        api::delete("Pod", &case.name, &pod.name);
    }
    pods.into_iter().for_each(|(pod, _)| pod.delete());
}

/// Serves `git://10.96.1.2/site.git` until the result is dropped.
pub fn serve_git(case: &Case) -> Undo {
    let root = format!("/srv/shared/{}", case.name);
    let start = format!("git init -qb main {root}/site.git; cd {root}/site.git; git config user.name test; git config user.email test@example.com
         commit() {{ echo $1 >page; git add page; git commit -qm $1; }}
         commit first; git tag v1; commit second; git checkout -qb draft; commit third; git checkout -q --detach; commit fourth; git update-ref refs/pull/7/head HEAD
         git checkout -q main; git update-server-info
         timeout 600 git daemon --export-all --base-path={root} --port=9418 --reuseaddr >/dev/null 2>&1 & echo $! >{root}/pid");
    let server = Undo::after(NODE2, &start, &format!("kill $(cat {root}/pid)"));
    until(
        || NODE2.try_run("git ls-remote git://10.96.1.2/site.git"),
        Result::is_ok,
    )
    .unwrap();
    server
}

/// Serves a GlusterFS volume with the case's name until the result is dropped.
pub fn serve_glusterfs(case: &Case) -> Undo {
    let name = &case.name;
    let server = Undo::after(
        NODE2,
        "systemctl is-active -q glusterd || systemd-run --quiet --unit glusterd --property DefaultDependencies=no glusterd --no-daemon",
        "systemctl stop glusterd",
    );
    becomes(|| NODE2.try_run("gluster volume list").is_ok(), true);
    NODE2.run(&format!(
        "gluster volume create {name} 10.96.1.2:/srv/node/{name} force; gluster volume start {name}"
    ));
    server
}

#[test]
fn git_checks_out_a_revision_and_takes_options_as_text() {
    let case = with_driver(Case::new("git"), "git");
    let root = format!("/srv/shared/{}", case.name);
    let (_server, repository) = (serve_git(&case), "git://10.96.1.2/site.git");
    assert_eq!(
        example(
            &case,
            "git",
            &[("https://git.example/site.git", repository)]
        )("cat /data/page"),
        "second"
    );
    assert_passes_check("git", &format!("-o repository={repository}"));
    let odd = "-x/$(touch pwned) 'y'";
    let draft = case.run(
        "draft",
        NODE1,
        &[inline(
            "git",
            json!({"repository": repository, "revision": "draft", "directory": odd}),
        )],
    );
    assert_eq!(
        draft.exec("cd /data; cat ./*/*/page; ls -d ./*/*; stat -c %u ./*/*/page"),
        format!("third\n./{odd}\n0")
    );

    let at = |(name, revision)| {
        merged(
            inline(
                "git",
                json!({"repository": repository, "revision": revision, "directory": "."}),
            ),
            json!({"name": name}),
        )
    };
    let refs = [
        ("pull", "refs/pull/7/head"),
        ("branch", "refs/heads/draft"),
        ("tag", "refs/tags/v1"),
    ]
    .map(at);
    assert_eq!(
        case.run("refs", NODE1, &refs)
            .exec("cat /pull/page /branch/page /tag/page"),
        "fourth\nthird\nfirst"
    );

    let (files, login) = (
        lab_folder().join(format!("shared/{}/site.git/.git", case.name)),
        format!("Basic {}", BASE64_STANDARD.encode("me:p$ss 'w\"")),
    );
    let private = serve(move |request| {
        match request
            .headers()
            .get(header::AUTHORIZATION)
            .is_some_and(|given| *given == login)
        {
            true => {
                std::fs::read(files.join(request.uri().path().trim_start_matches("/private.git/")))
                    .map_err(|_| StatusCode::NOT_FOUND)
                    .into_response()
            }
            false => (
                StatusCode::UNAUTHORIZED,
                [(header::WWW_AUTHENTICATE, "Basic realm=\"git\"")],
            )
                .into_response(),
        }
    });
    let private = inline(
        "git",
        json!({"repository": format!("http://{private}/private.git"), "revision": "v1"}),
    );
    case.secret(
        "login",
        json!({"username": "me", "password": "p$ss 'w\"\n"}),
    );
    let pod = case.run(
        "private",
        NODE1,
        &[merged(
            private.clone(),
            json!({"csi": {"nodePublishSecretRef": {"name": "login"}}}),
        )],
    );
    assert_eq!(pod.exec("cat /data/private/page; grep -rlF 'p$ss' /data; ls /data/private/.git/hooks 2>/dev/null || :"), "first");

    let with = |more| inline("git", merged(json!({"repository": repository}), more));
    assert_all_refused(
        &case,
        vec![
            (private, "Authentication failed"),
            (with(json!({"repository": null})), "write an https://"),
            (
                with(json!({"repository": "ext::sh -c id"})),
                "write an https://",
            ),
            (
                with(json!({"repository": format!("file://{root}/site.git")})),
                "write an https://",
            ),
            (
                with(json!({"repository": "https://me:pw@10.96.1.2/a"})),
                "in the volume's Secret",
            ),
            (
                with(json!({"repository": "git://10.96.1.2:1/site.git"})),
                "Connection refused",
            ),
            (with(json!({"revision": "--orphan=x"})), "write a branch"),
            (
                with(json!({"revision": "absent"})),
                "has no revision 'absent'",
            ),
            (with(json!({"directory": "a/../../b"})), "no '..'"),
        ],
    );
    api::delete("Pod", &case.name, "");
    becomes(
        || NODES.map(|node| node.list("/var/lib/flexor-git").len()),
        [0; 2],
    );
}

#[test]
fn glusterfs_mounts_from_the_first_server_that_answers() {
    let case = with_driver(Case::new("gluster"), "glusterfs");
    let name = &case.name;
    let _server = serve_glusterfs(&case);
    example(
        &case,
        "glusterfs",
        &[
            ("gluster1.example,gluster2.example", "127.0.0.2, 10.96.1.2"),
            ("volume: media", &format!("volume: {name}")),
            (
                "spec:\n  terminationG",
                "spec:\n  nodeName: node1\n  terminationG",
            ),
        ],
    )("echo shared >/data/file");
    assert_passes_check(
        "glusterfs",
        &format!("-o servers=10.96.1.2 -o volume={name}"),
    );
    let with = |pv, more, spec| {
        persistent(
            &case,
            pv,
            "glusterfs",
            merged(json!({"servers": "10.96.1.2", "volume": name}), more),
            spec,
        )
    };
    let reader = case.run(
        "reader",
        NODE2,
        &[with("ro", json!({}), json!({"csi": {"readOnly": true}}))],
    );
    reader.shows("/data/file", "shared");
    assert_has(
        &reader.try_exec("touch /data/new").unwrap_err(),
        "Read-only",
    );
    assert_all_refused(
        &case,
        vec![
            (inline("glusterfs", json!({})), "closed to inline volumes"),
            (
                with("typo", json!({"server": "x"}), json!({})),
                "unknown option 'server'",
            ),
            (
                with("inject", json!({"servers": "a,-ox"}), json!({})),
                "write host names",
            ),
            (
                with("expand", json!({"volume": "$(id)"}), json!({})),
                "write the name of a GlusterFS volume",
            ),
            (
                with("absent", json!({"volume": "absent"}), json!({})),
                "cannot mount the volume absent from 10.96.1.2: ",
            ),
            (
                with("away", json!({"servers": "127.0.0.2"}), json!({})),
                "from 127.0.0.2: ",
            ),
        ],
    );
    case.delete("Pod", "glusterfs");
    reader.delete();
    assert_eq!(NODE1.run("ls /var/log/glusterfs | grep flexor- || :"), "");
}
