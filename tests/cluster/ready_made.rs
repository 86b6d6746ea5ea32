//! The drivers in `manifests/drivers`, and their examples.

use std::sync::Mutex;

use axum::response::IntoResponse;
use base64::{Engine, prelude::BASE64_STANDARD};
use http::{StatusCode, header};

use crate::harness::{drivers::claimed, servers::*, *};

pub fn with_driver(case: Case, driver: &str) -> Case {
    static APPLYING: Mutex<()> = Mutex::new(());
    let _turn = APPLYING.lock();
    kubectl(&format!("apply -k {}/manifests/drivers", repository().display()));
    kubectl(&format!("wait --for=condition=Ready --timeout=2m flexdriver/flexor-{driver}"));
    case
}

/// Applies an example with these texts replaced, and returns a way to run commands in its pod.
pub fn example(case: &Case, driver: &str, replacements: &[(&str, &str)]) -> impl Fn(&str) -> String + use<> {
    let example =
        std::fs::read_to_string(repository().join(format!("docs/examples/drivers/{driver}.yaml"))).unwrap();
    let prefix = format!("{}-", case.name);
    let own = [("example-", &*prefix)]
        .into_iter()
        .chain(replacements.iter().copied())
        .fold(example, |text, (old, new)| text.replace(old, new));
    for object in own.split("---\n").map(|document| serde_saphyr::from_str::<Value>(document).unwrap()) {
        case.create(&text(&object["kind"]), &text(&object["metadata"]["name"]), object.clone());
    }
    until(
        || (api::condition(&case.get("Pod", driver), "Ready")["status"].take(), case.events(driver)),
        |(ready, _)| ready == "True",
    );
    let (namespace, pod) = (case.name.clone(), driver.to_owned());
    move |script| lab(&["kubectl", "exec", "-n", &namespace, &pod, "--", "sh", "-c", script])
}

/// Runs `flexor check` on a node.
pub fn passes_check(driver: &str, options: &str) {
    let script = repository().join(format!("manifests/drivers/{driver}.sh"));
    assert!(!std::fs::read_to_string(&script).unwrap().contains("${"), "Flux would substitute it");
    assert_has(
        &NODE1.run(&format!(
            "TMPDIR=/run {} check {} {options}",
            env!("CARGO_BIN_EXE_flexor"),
            script.display()
        )),
        "passes.",
    );
}

pub fn persistent(case: &Case, name: &str, driver: &str, options: Value, more: Value) -> Value {
    let attributes = merged(json!({"flexor.dev/driver": format!("flexor/{driver}")}), options);
    claimed("data", &case.claim_with(name, attributes, "320Mi", more))
}

fn inline(driver: &str, options: Value) -> Value {
    let attributes = merged(json!({"flexor.dev/driver": format!("flexor/{driver}")}), options);
    volume("data", "csi", json!({"driver": "flex.flexor.dev", "volumeAttributes": attributes}))
}

/// Each volume's pod gets an event with its cause, and leaves nothing.
pub fn all_refused(case: &Case, faults: Vec<(Value, &str)>) {
    let launch = |(n, (volume, cause))| (case.launch(&format!("bad{n}"), NODE1, &[volume], json!({})), cause);
    let pods: Vec<_> = faults.into_iter().enumerate().map(launch).collect();
    for (pod, cause) in &pods {
        pod.event(cause);
        api::delete("Pod", &case.name, &pod.name);
    }
    pods.into_iter().for_each(|(pod, _)| pod.delete());
}

#[test]
fn git_checks_out_a_revision_and_takes_options_as_text() {
    let case = with_driver(Case::new("git"), "git");
    let root = format!("/srv/shared/{}", case.name);
    NODE2.run(&format!(
        "git init -qb main {root}/site.git; cd {root}/site.git; git config user.name test; git config user.email test@example.com
         commit() {{ echo $1 >page; git add page; git commit -qm $1; }}
         commit first; git tag v1; commit second; git checkout -qb draft; commit third; git checkout -q --detach; commit fourth; git update-ref refs/pull/7/head HEAD
         git checkout -q main; git update-server-info
         timeout 600 git daemon --export-all --base-path={root} --port=9418 --reuseaddr >/dev/null 2>&1 & echo $! >{root}/pid"
    ));
    let repository = "git://10.96.1.2/site.git";
    becomes(|| NODE1.try_run(&format!("git ls-remote {repository}")).is_ok(), true);
    assert_eq!(
        example(&case, "git", &[("https://git.example/site.git", repository)])("cat /data/page"),
        "second"
    );
    passes_check("git", &format!("-o repository={repository}"));
    let odd = "-x/$(touch pwned) 'y'";
    let draft = case.run(
        "draft",
        NODE1,
        &[inline("git", json!({"repository": repository, "revision": "draft", "directory": odd}))],
    );
    assert_eq!(
        draft.exec("cd /data; cat ./*/*/page; ls -d ./*/*; stat -c %u ./*/*/page"),
        format!("third\n./{odd}\n0")
    );

    let at = |(name, revision)| {
        merged(
            inline("git", json!({"repository": repository, "revision": revision, "directory": "."})),
            json!({"name": name}),
        )
    };
    let refs =
        [("pull", "refs/pull/7/head"), ("branch", "refs/heads/draft"), ("tag", "refs/tags/v1")].map(at);
    assert_eq!(
        case.run("refs", NODE1, &refs).exec("cat /pull/page /branch/page /tag/page"),
        "fourth\nthird\nfirst"
    );

    let (files, login) = (
        lab_folder().join(format!("shared/{}/site.git/.git", case.name)),
        format!("Basic {}", BASE64_STANDARD.encode("me:p$ss 'w\"")),
    );
    let private = serve(move |request| {
        match request.headers().get(header::AUTHORIZATION).is_some_and(|given| *given == login) {
            true => std::fs::read(files.join(request.uri().path().trim_start_matches("/private.git/")))
                .map_err(|_| StatusCode::NOT_FOUND)
                .into_response(),
            false => (StatusCode::UNAUTHORIZED, [(header::WWW_AUTHENTICATE, "Basic realm=\"git\"")])
                .into_response(),
        }
    });
    let private =
        inline("git", json!({"repository": format!("http://{private}/private.git"), "revision": "v1"}));
    case.secret("login", json!({"username": "me", "password": "p$ss 'w\"\n"}));
    let pod = case.run(
        "private",
        NODE1,
        &[merged(private.clone(), json!({"csi": {"nodePublishSecretRef": {"name": "login"}}}))],
    );
    assert_eq!(
        pod.exec(
            "cat /data/private/page; grep -rlF 'p$ss' /data; ls /data/private/.git/hooks 2>/dev/null || :"
        ),
        "first"
    );

    let with = |more| inline("git", merged(json!({"repository": repository}), more));
    all_refused(
        &case,
        vec![
            (private, "Authentication failed"),
            (with(json!({"repository": null})), "write an https://"),
            (with(json!({"repository": "ext::sh -c id"})), "write an https://"),
            (with(json!({"repository": format!("file://{root}/site.git")})), "write an https://"),
            (with(json!({"repository": "https://me:pw@10.96.1.2/a"})), "in the volume's Secret"),
            (with(json!({"repository": "git://10.96.1.2:1/site.git"})), "Connection refused"),
            (with(json!({"revision": "--orphan=x"})), "write a branch"),
            (with(json!({"revision": "absent"})), "has no revision 'absent'"),
            (with(json!({"directory": "a/../../b"})), "no '..'"),
        ],
    );
    api::delete("Pod", &case.name, "");
    becomes(|| NODES.map(|node| node.list("/var/lib/flexor-git").len()), [0; 2]);
    NODE2.run(&format!("kill $(cat {root}/pid)"));
}

#[test]
fn glusterfs_mounts_from_the_first_server_that_answers() {
    let case = with_driver(Case::new("gluster"), "glusterfs");
    let name = &case.name;
    NODE2.run("systemctl is-active -q glusterd || systemd-run --quiet --unit glusterd --property DefaultDependencies=no glusterd --no-daemon");
    becomes(|| NODE2.try_run("gluster volume list").is_ok(), true);
    NODE2.run(&format!(
        "gluster volume create {name} 10.96.1.2:/srv/node/{name} force; gluster volume start {name}"
    ));
    example(
        &case,
        "glusterfs",
        &[
            ("gluster1.example,gluster2.example", "127.0.0.2, 10.96.1.2"),
            ("volume: media", &format!("volume: {name}")),
            ("spec:\n  terminationG", "spec:\n  nodeName: node1\n  terminationG"),
        ],
    )("echo shared >/data/file");
    passes_check("glusterfs", &format!("-o servers=10.96.1.2 -o volume={name}"));
    let with = |pv, more, spec| {
        persistent(
            &case,
            pv,
            "glusterfs",
            merged(json!({"servers": "10.96.1.2", "volume": name}), more),
            spec,
        )
    };
    let reader = case.run("reader", NODE2, &[with("ro", json!({}), json!({"csi": {"readOnly": true}}))]);
    reader.shows("/data/file", "shared");
    assert_has(&reader.try_exec("touch /data/new").unwrap_err(), "Read-only");
    all_refused(
        &case,
        vec![
            (inline("glusterfs", json!({})), "closed to inline volumes"),
            (with("typo", json!({"server": "x"}), json!({})), "unknown option 'server'"),
            (with("inject", json!({"servers": "a,-ox"}), json!({})), "write host names"),
            (with("expand", json!({"volume": "$(id)"}), json!({})), "write the name of a GlusterFS volume"),
            (
                with("absent", json!({"volume": "absent"}), json!({})),
                "cannot mount the volume absent from 10.96.1.2: ",
            ),
            (with("away", json!({"servers": "127.0.0.2"}), json!({})), "from 127.0.0.2: "),
        ],
    );
    case.delete("Pod", "glusterfs");
    reader.delete();
    NODE2.run("systemctl stop glusterd");
    assert_eq!(NODE1.run("ls /var/log/glusterfs | grep flexor- || :"), "");
}

#[test]
fn loop_images_grow_move_and_stay_in_their_namespace() {
    let (case, neighbour) = (with_driver(Case::new("loop"), "loop"), Case::beside("neighbour"));
    let store = "/var/lib/flexor-loop";
    NODES.iter().for_each(|node| drop(node.run(&format!("mkdir -p {store} /srv/shared/loop; mountpoint -q {store} || mount --bind /srv/shared/loop {store}"))));
    example(&case, "loop", &[])("touch /data/file");
    passes_check("loop", "-o size=320Mi --fs-type xfs --grow 320Mi:400Mi");

    let disk = [persistent(&case, "pv", "loop", json!({"size": "320Mi"}), json!({"csi": {"fsType": "xfs"}}))];
    let first = case.run("first", NODE1, &disk);
    first.exec("echo moved >/data/file");
    crate::disks::grow(&case, &first, &format!("{}-pv", case.name), "640Mi");
    first.delete();
    assert_eq!(
        case.run("second", NODE2, &disk)
            .exec("cat /data/file; [ $(df -m /data | awk 'END { print $2 }') -gt 500 ]"),
        "moved"
    );

    // Two volumes that start together over one new image.
    let twins = ["a", "b"].map(|name| {
        case.launch(
            name,
            NODE2,
            &[merged(inline("loop", json!({"size": "8M", "image": "twins"})), json!({"name": name}))],
            json!({}),
        )
    });
    let [a, b] = twins.map(Pod::running);
    a.exec("echo one >/a/file");
    a.delete();
    b.shows("/b/file", "one");
    b.delete();
    NODE2.run(&format!("e2fsck -fn {store}/images/{}/twins.img", case.name));

    let scratch = [inline("loop", json!({"size": "8M"}))];
    let [own, other] = [&case, &neighbour].map(|case| case.run("inline", NODE1, &scratch));
    own.exec("echo private >/data/file");
    assert_eq!(other.exec("ls /data"), "lost+found");
    let rival = case.launch("rival", NODE2, &scratch, json!({}));
    rival.event("is attached to node1");
    [own, other].into_iter().for_each(Pod::delete);
    rival.running().shows("/data/file", "private");

    all_refused(
        &neighbour,
        vec![
            (inline("loop", json!({"image": "new"})), "write a size from"),
            (
                merged(
                    inline("loop", json!({"image": "new", "size": "9Mi"})),
                    json!({"csi": {"fsType": "xfs"}}),
                ),
                "from 300Mi",
            ),
            (
                inline("loop", json!({"image": "new", "size": "9999999999999999999999Ti"})),
                "write a size from",
            ),
            (
                inline("loop", json!({"size": "8M", "image": format!("../{}/data", case.name)})),
                "write lower-case letters",
            ),
            (inline("loop", json!({"size": "8M", "kubernetes.io/pod.namespace": case.name})), "is reserved"),
        ],
    );
    assert_eq!(NODE1.list(&format!("{store}/images/{}", neighbour.name)), ["data.img"]);
    api::delete("Pod", &case.name, "");
    becomes(|| NODE1.list(&format!("{store}/attached")), Vec::<String>::new());
}

/// `flexor/loop` under another name, with a store that the nodes do not share.
fn local_loop(case: &Case) -> drivers::Driver<'_> {
    let script = std::fs::read_to_string(repository().join("manifests/drivers/loop.sh")).unwrap();
    let script = script.replace("store=/var/lib/flexor-loop", &format!("store=/srv/node/{}", case.name));
    case.declare("loop", &script, json!({})).ready()
}

#[test]
fn sizes_and_filesystems_may_be_written_in_the_usual_ways() {
    let case = Case::new("loop-sizes");
    let driver = local_loop(&case);
    let sized =
        |name, size| merged(driver.inline(name, json!({"size": size})), json!({"csi": {"fsType": "EXT4"}}));
    let attributes = json!({"flexor.dev/driver": driver.name, "size": "0.3Gi"});
    let claim = case.claim_with("pv", attributes, "0.3Gi", json!({"csi": {"fsType": "XFS"}}));
    let pod = case.run("user", NODE1, &[sized("a", "100MB"), sized("b", "1e8"), claimed("data", &claim)]);
    let image_size = |name: &str| {
        NODE1.path(&format!("/srv/node/{0}/images/{0}/{name}.img", case.name)).metadata().unwrap().len()
    };
    assert!(["a", "b"].map(image_size).iter().all(|size| (100_000_000..101_000_000).contains(size)));
    // 0.6Gi, which is not a whole number of bytes, as the API server writes it.
    crate::disks::grow(&case, &pod, &claim, "644245094400m");
    assert!(image_size(&claim) >= 644_245_095 && crate::disks::mebibytes(&pod, "/data") > 500);
    pod.delete();
}

#[test]
fn a_loop_volume_fails_on_a_node_that_does_not_have_its_image() {
    let case = Case::new("loop-away");
    let disk = [claimed("data", &case.claim("pv", &local_loop(&case), "8Mi", json!({})))];
    let first = case.run("first", NODE1, &disk);
    first.exec("echo here >/data/file");
    first.delete();
    let moved = case.launch("moved", NODE2, &disk, json!({}));
    moved.event("its data is on node1");
    let images = format!("/srv/node/{0}/images/{0}", case.name);
    assert_eq!(NODE2.list(&images), Vec::<String>::new());

    // The remedy that the error names. The image that stays behind is then out of date.
    let image = format!("{images}/{}-pv.img", case.name);
    std::fs::copy(NODE1.path(&image), NODE2.path(&format!("/srv/node/{}/copy", case.name))).unwrap();
    NODE2.run(&format!("mkdir -p {images}; mv /srv/node/{}/copy {image}", case.name));
    let moved = moved.running();
    moved.shows("/data/file", "here");
    moved.delete();
    case.launch("back", NODE1, &disk, json!({})).event("is an old copy: its data is on node2");
}

#[test]
fn a_reader_and_a_writer_share_a_loop_image_whichever_comes_first() {
    let case = Case::new("loop-reader");
    let driver = local_loop(&case);
    let claim = case.claim("pv", &driver, "8Mi", json!({}));
    let volumes = |read_only: bool| {
        [
            merged(claimed("a", &claim), json!({"persistentVolumeClaim": {"readOnly": read_only}})),
            merged(driver.inline("b", json!({"size": "8M"})), json!({"csi": {"readOnly": read_only}})),
        ]
    };
    NODE1.run(&format!(
        "mkdir -p /srv/node/{0}/images/{0}; cd /srv/node/{0}/images/{0}; mkfs.ext4 -q b.img 8M; mkfs.ext4 -q {claim}.img 8M",
        case.name
    ));
    let early = case.run("early", NODE1, &volumes(true));
    let writer = case.run("writer", NODE1, &volumes(false));
    let late = case.run("late", NODE1, &volumes(true));
    writer.exec("echo one >/a/file; echo two >/b/file");
    for reader in [&early, &late] {
        reader.shows("/a/file /b/file", "one\ntwo");
        assert_eq!(reader.exec("touch /a/new /b/new 2>&1 | grep -c Read-only"), "2");
    }
    api::delete("Pod", &case.name, "");
    [early, writer, late].into_iter().for_each(Pod::delete);
    becomes(|| NODE1.run("losetup --list").contains(&case.name), false);
}
