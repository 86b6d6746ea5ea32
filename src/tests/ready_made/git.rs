//! `flexor/git`, against real servers for git's own protocol and for ssh, and a file server for HTTP.

use std::{
    fs,
    os::fd::OwnedFd,
    path::{Path, PathBuf},
    process::Stdio,
};

use axum::{extract::Request, response::IntoResponse};
use base64::{Engine, prelude::BASE64_STANDARD};
use http::{StatusCode, header};
use serde_json::{Value, json};
use tokio::{net::TcpListener, process::Command};

use super::{ON_EACH_NODE, install, install_as, s3::S3Server, serve_with_tls, use_no_name_server};
use crate::tests::{
    cluster::{Cluster, merged},
    driver::Driver,
    node::try_run,
    pod::{Pod, private_cluster},
    waiting::{assert_has, becomes},
};

/// The file `page` names each commit: `v1` has the first, `main` the second, `draft` the third, and a pull request the fourth.
const HISTORY: &str =
    "git init -qb main; git config user.name test; git config user.email test@example.com
    commit() { echo $1 >page; git add page; git commit -qm $1; }
    commit first; git tag v1; commit second; git checkout -qb draft; commit third
    git checkout -q --detach; commit fourth; git update-ref refs/pull/7/head HEAD
    git checkout -q main; git update-server-info";

/// Runs a script in the repository, without the git settings of the caller.
#[track_caller]
fn change(repository: &Path, script: &str) {
    let own = "unset $(git rev-parse --local-env-vars); export GIT_CONFIG_GLOBAL=/dev/null GIT_CONFIG_NOSYSTEM=1";
    try_run(repository, &format!("{own}; {script}")).unwrap();
}

/// Returns the driver, and the folder of the repository `site.git`.
fn driver_and_repository(cluster: &Cluster) -> (Driver, PathBuf) {
    let repository = cluster.folder().join("site.git");
    fs::create_dir(&repository).unwrap();
    change(&repository, HISTORY);
    (install(cluster, "git", ON_EACH_NODE), repository)
}

fn listen(cluster: &Cluster) -> (TcpListener, u16) {
    let runtime = cluster.nodes[0].process.runtime();
    let listener = runtime.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
    let port = listener.local_addr().unwrap().port();
    (listener, port)
}

/// Runs the script for each connection, as inetd does, so that no server is left to stop. Each run has a mount
/// namespace of its own. Returns the port.
fn serve(cluster: &Cluster, script: &'static str) -> u16 {
    let ((listener, port), folder) = (listen(cluster), cluster.folder().to_owned());
    cluster.nodes[0].process.runtime().spawn(async move {
        loop {
            let socket = listener.accept().await.unwrap().0.into_std().unwrap();
            socket.set_nonblocking(false).unwrap();
            let socket = OwnedFd::from(socket);
            let mut command = Command::new("unshare");
            command
                .args(["--mount", "sh", "-ec", script])
                .current_dir(&folder);
            command.stdin(socket.try_clone().unwrap()).stdout(socket);
            command.stderr(Stdio::null()).spawn().unwrap();
        }
    });
    port
}

/// Returns the repository's URL.
fn serve_git(cluster: &Cluster) -> String {
    let port = serve(
        cluster,
        r#"exec git daemon --inetd --log-destination=none --export-all --base-path="$PWD""#,
    );
    format!("git://127.0.0.1:{port}/site.git")
}

fn with_secret(volume: Value, secret: &str) -> Value {
    merged(
        volume,
        json!({"csi": {"nodePublishSecretRef": {"name": secret}}}),
    )
}

#[track_caller]
fn delete_and_find_nothing(cluster: &Cluster, pod: &Pod) {
    pod.delete();
    assert_eq!(cluster.nodes[0].list("git"), Vec::<String>::new());
}

#[test]
fn a_revision_is_checked_out_and_options_stay_text() {
    let cluster = private_cluster();
    let ((driver, _), url) = (driver_and_repository(&cluster), serve_git(&cluster));
    let at = |name, revision, directory| {
        let options = json!({"repository": url, "revision": revision, "directory": directory});
        driver.inline(name, options)
    };
    let odd = "-x/$(touch pwned) 'y'";
    let volumes = [
        at("data", "draft", odd),
        at("pull", "refs/pull/7/head", "."),
        at("branch", "refs/heads/draft", "."),
        at("tag", "refs/tags/v1", "."),
    ];
    let pod = cluster.run("user", &volumes);
    assert_eq!(
        pod.exec("cd data; cat ./*/*/page; ls -d ./*/*; stat -c %u ./*/*/page"),
        format!("third\n./{odd}\n0")
    );
    assert_eq!(
        pod.exec("cat pull/page branch/page tag/page"),
        "fourth\nthird\nfirst"
    );
    let away = json!({"repository": "git://127.0.0.1:1/site.git"});
    cluster.assert_all_refused(
        "shop",
        &[
            (driver.inline("data", away), "Connection refused"),
            (at("data", "absent", "."), "has no revision 'absent'"),
        ],
    );
    delete_and_find_nothing(&cluster, &pod);
}

#[test]
fn a_revision_means_the_same_whether_or_not_it_is_followed_and_what_is_missing_is_said() {
    let cluster = private_cluster();
    let ((driver, repository), url) = (driver_and_repository(&cluster), serve_git(&cluster));
    let newer = cluster.folder().join("newer.git");
    fs::create_dir(&newer).unwrap();
    change(
        &newer,
        &format!("export GIT_DEFAULT_HASH=sha256; {HISTORY}"),
    );
    let short = try_run(&repository, "cut -c 1-8 .git/refs/tags/v1").unwrap();
    change(
        &repository,
        "git checkout -qb large; mkdir a; echo '*.bin filter=lfs' >a/.gitattributes; touch .gitmodules; git add -A; git commit -qm large",
    );
    for seconds in [None, Some("3600")] {
        let at = |name, url: &str, revision: &str| {
            let options = json!({"repository": url, "revision": revision, "directory": ".", "flexor.dev/refresh-seconds": seconds});
            driver.inline(name, options)
        };
        let volumes = [
            at("short", &url, &short),
            at("remote", &url, "origin/draft"),
            at("sha256", &url.replace("site", "newer"), ""),
            at("large", &url, "large"),
        ];
        let pod = cluster.run("user", &volumes);
        assert_eq!(
            pod.exec("cat short/page remote/page sha256/page"),
            "first\nthird\nsecond"
        );
        pod.event(r#""large" is mounted, but its Git LFS files are only pointers and its submodules are empty"#);
        assert_eq!(pod.events("VolumeWarning").len(), 1);
        delete_and_find_nothing(&cluster, &pod);
    }
}

#[test]
fn a_sites_own_ca_is_trusted_and_a_name_of_the_clusters_dns_is_explained() {
    let cluster = private_cluster();
    let ((driver, _), mut server) = (driver_and_repository(&cluster), S3Server::new("127.0.0.1"));
    let authority = serve_with_tls(&cluster, &mut server, &["http"]);
    try_run(
        cluster.folder(),
        &format!("cp -r site.git/.git {}", server.path("site.git").display()),
    )
    .unwrap();
    let from = |host: &str| {
        driver.inline(
            "data",
            json!({"repository": format!("https://{host}/my-bucket/site.git")}),
        )
    };
    cluster.api.secret("site", json!({"ca.crt": authority}));
    let pod = cluster.run("user", &[with_secret(from(&server.address), "site")]);
    assert_eq!(pod.exec("cat data/site/page"), "second");
    use_no_name_server(&cluster);
    cluster.assert_all_refused(
        "shop",
        &[
            (from(&server.address), "put its CA in the Secret as ca.crt"),
            (from("git.shop.svc.cluster.local"), "write its cluster IP"),
        ],
    );
    delete_and_find_nothing(&cluster, &pod);
}

#[test]
fn a_password_reaches_the_server_and_not_the_volume() {
    let cluster = private_cluster();
    let ((driver, repository), (listener, port)) =
        (driver_and_repository(&cluster), listen(&cluster));
    let login = format!("Basic {}", BASE64_STANDARD.encode("me:p$ss 'w\""));
    let answer = async move |request: Request| {
        let given = request.headers().get(header::AUTHORIZATION);
        if given.is_none_or(|given| *given != login) {
            let challenge = [(header::WWW_AUTHENTICATE, "Basic realm=\"git\"")];
            return (StatusCode::UNAUTHORIZED, challenge).into_response();
        }
        let file = request.uri().path().strip_prefix("/private.git/");
        let file = file.filter(|file| !file.contains(".."));
        let content =
            file.and_then(|file| fs::read(format!("{}/.git/{file}", repository.display())).ok());
        content.ok_or(StatusCode::NOT_FOUND).into_response()
    };
    let server = axum::serve(listener, axum::Router::new().fallback(answer));
    cluster.nodes[0]
        .process
        .runtime()
        .spawn(server.into_future());

    let url = format!("http://127.0.0.1:{port}/private.git");
    let volume = driver.inline("data", json!({"repository": url, "revision": "v1"}));
    cluster.api.secret(
        "login",
        json!({"username": "me", "password": "p$ss 'w\"\n"}),
    );
    let pod = cluster.run("user", &[with_secret(volume.clone(), "login")]);
    let look = "cat data/private/page; grep -rlF 'p$ss' data/ || :; ls data/private/.git/hooks 2>/dev/null || :";
    assert_eq!(pod.exec(look), "first");
    let with = |name, data| {
        cluster.api.secret(name, data);
        with_secret(volume.clone(), name)
    };
    let of_git_sync =
        json!({"GITSYNC_USERNAME": "\u{feff}me\r\n", "GITSYNC_PASSWORD": "p$ss 'w\"\r\n"});
    cluster
        .run("other", &[with("git-sync", of_git_sync)])
        .delete();
    cluster.assert_all_refused(
        "shop",
        &[
            (
                with("wrong", json!({"username": "someone"})),
                "Authentication failed",
            ),
            (
                with("misnamed", json!({"login": "someone"})),
                "has no key username and password",
            ),
            (volume.clone(), "set the volume's nodePublishSecretRef"),
        ],
    );
    delete_and_find_nothing(&cluster, &pod);
}

#[test]
fn a_branch_is_followed() {
    let cluster = private_cluster();
    let ((driver, repository), url) = (driver_and_repository(&cluster), serve_git(&cluster));
    let commit = |script: &str| {
        change(
            &repository,
            &format!("{script}; git add -A; git commit -qm more"),
        )
    };
    commit("git checkout -qb live; echo 1 | tee a b >'old name'");
    let followed = |(name, directory)| {
        let options = json!({"repository": url, "revision": "live", "directory": directory, "flexor.dev/refresh-seconds": "10"});
        with_secret(driver.inline(name, options), "poke")
    };
    cluster.api.secret("poke", json!({}));
    let pod = cluster.run(
        "follower",
        &[("top", "."), ("deep", "./x/site/")].map(followed),
    );
    assert_eq!(
        pod.exec("cat top/a deep/x/site/b; ls top/ | xargs"),
        "1\n1\na b old name page"
    );
    // A link must not name a path on the node, which a container does not have.
    assert_eq!(pod.exec("find top/ deep/ -lname '/*'"), "");

    // A reader that is inside a tree keeps it, and a link that the pod plants leads nowhere on the node.
    let outside = cluster.folder().join("outside");
    fs::create_dir(&outside).unwrap();
    let old_tree = pod.exec(&format!(
        "ln -s {} top/new; readlink -f deep/x/site",
        outside.display()
    ));
    commit("echo 2 | tee a b >new; rm 'old name'");
    pod.shows("top/a top/new deep/x/site/b", "2\n2\n2");
    assert_eq!(pod.exec(&format!("cd '{old_tree}'; cat a b")), "1\n1");
    becomes(|| pod.exec("ls top/ | xargs"), "a b new page");
    assert_eq!(fs::read_dir(outside).unwrap().count(), 0);

    // A change to the Secret saves the wait for the schedule.
    commit("echo 3 >a");
    cluster.api.secret("poke", json!({"round": "third"}));
    pod.shows("top/a deep/x/site/a", "3\n3");
    becomes(
        || pod.exec("ls -d deep/..[0-9a-f][0-9a-f][0-9a-f][0-9a-f]* | wc -l"),
        "2",
    );
    change(&repository, "git checkout -q main; git branch -qD live");
    cluster.api.secret("poke", json!({"round": "fourth"}));
    assert_has(&pod.event("RefreshFailed"), "has no revision 'live'");
    assert_eq!(pod.exec("cat top/a"), "3");
    delete_and_find_nothing(&cluster, &pod);
}

#[test]
fn a_tree_stays_for_as_long_as_a_sub_path_has_it_mounted() {
    let cluster = private_cluster();
    let ((driver, repository), url) = (driver_and_repository(&cluster), serve_git(&cluster));
    let options =
        json!({"repository": url, "directory": ".", "flexor.dev/refresh-seconds": "3600"});
    cluster.api.secret("poke", json!({}));
    let pod = cluster.run(
        "user",
        &[with_secret(driver.inline("data", options), "poke")],
    );
    let show = |script: &str, page: &str| {
        change(&repository, script);
        cluster.api.secret("poke", json!({"round": page}));
        pod.shows("data/page", page);
    };
    let commit = |page: &str| show(&format!("echo {page} >page; git commit -qam {page}"), page);
    pod.exec("mkdir part; mount --bind data/..data/ part");
    change(&repository, "git tag mounted");
    ["a", "b", "c"].into_iter().for_each(commit);
    assert_eq!(pod.exec("cat part/page"), "second");
    show("git reset -q --hard mounted", "second");
    assert_eq!(pod.exec("cat part/page; umount part"), "second");
    ["d", "e"].into_iter().for_each(commit);
    becomes(
        || pod.exec("ls -d data/..[0-9a-f][0-9a-f][0-9a-f]* | wc -l"),
        "2",
    );
    delete_and_find_nothing(&cluster, &pod);
}

#[test]
fn a_checkout_is_marked_done_only_after_it_is_synced() {
    let cluster = private_cluster();
    let ((_driver, _), url) = (driver_and_repository(&cluster), serve_git(&cluster));
    let log = cluster.folder().join("syncs");
    // The last argument is the folder of the checkout.
    let script = format!(
        "#!/bin/sh\nfor work; do :; done\necho $(cd \"$work\"; ls done volume/site/page) >>'{}'",
        log.display()
    );
    let sync = json!({"name": "sync", "source": {"script": script}});
    let driver = install_as(&cluster, "git", "watched", ON_EACH_NODE, &[sync]);
    let _pod = cluster.run("user", &[driver.inline("data", json!({"repository": url}))]);
    assert_eq!(
        fs::read_to_string(log).unwrap(),
        "volume/site/page\ndone volume/site/page\n"
    );
}

/// Starts a server that accepts the file `key` and not `other`. Returns its port.
fn serve_ssh(cluster: &Cluster, folder: &Path) -> u16 {
    // The server has users and a home of its own, and no syslog, so that the machine's are not touched.
    let prepare = r#"mkdir -p home/.ssh; chmod 700 home; dropbearkey -t ed25519 -f host
        for key in key other; do ssh-keygen -q -t ed25519 -N '' -f $key; done; cp key.pub home/.ssh/authorized_keys
        echo "root:x:0:0::$PWD/home:/bin/sh" >passwd; : >shadow"#;
    try_run(folder, prepare).unwrap();
    serve(
        cluster,
        "mount --bind passwd /etc/passwd; mount --bind shadow /etc/shadow
         [ ! -e /dev/log ] || mount --bind /dev/null /dev/log
         PATH=$PATH:/usr/sbin exec dropbear -i -s -r host",
    )
}

#[test]
fn ssh_needs_the_key_and_the_known_host() {
    let cluster = private_cluster();
    let ((driver, repository), folder) = (driver_and_repository(&cluster), cluster.folder());
    let port = serve_ssh(&cluster, folder);
    let read = |file| try_run(folder, &format!("cat {file}")).unwrap();
    let known = try_run(
        folder,
        &format!("ssh-keyscan -T 60 -t ed25519 -p {port} 127.0.0.1"),
    )
    .unwrap();
    let url = format!("ssh://root@127.0.0.1:{port}{}", repository.display());
    let from = |url: &str| driver.inline("data", json!({"repository": url, "revision": "v1"}));
    let with = |name, more| {
        let right =
            json!({"ssh-privatekey": read("key").replace('\n', "\r\n"), "known_hosts": known});
        cluster.api.secret(name, merged(right, more));
        with_secret(from(&url), name)
    };
    let pod = cluster.run("user", &[with("right", json!({}))]);
    assert_eq!(pod.exec("cat data/site/page"), "first");
    let impostor = format!("[127.0.0.1]:{port} {}", read("other.pub"));
    cluster.assert_all_refused(
        "shop",
        &[
            (
                with("stranger", json!({"ssh-privatekey": read("other")})),
                "Permission denied",
            ),
            (
                with("impostor", json!({"known_hosts": impostor})),
                "Host key verification failed",
            ),
            (
                with("unknown", json!({"known_hosts": null})),
                "has no key known_hosts",
            ),
        ],
    );
    delete_and_find_nothing(&cluster, &pod);
}

#[test]
fn options_that_could_run_a_program_or_leave_the_volume_are_refused() {
    let cluster = private_cluster();
    let driver = install(&cluster, "git", ON_EACH_NODE);
    let with = |more| {
        driver.inline(
            "data",
            merged(json!({"repository": "git://127.0.0.1:1/site.git"}), more),
        )
    };
    let from = |repository: &str| with(json!({"repository": repository}));
    cluster.assert_all_refused(
        "shop",
        &[
            (with(json!({"repository": null})), "write an https://"),
            (from("ext::sh -c id"), "write an https://"),
            (from("file:///srv/site.git"), "write an https://"),
            (from("git@-oProxyCommand=id:a"), "write an https://"),
            (
                from("https://me:pw@127.0.0.1:1/a"),
                "in the volume's Secret",
            ),
            (with(json!({"revision": "--orphan=x"})), "write a branch"),
            (with(json!({"directory": "a/../../b"})), "no '..'"),
        ],
    );
    assert_eq!(cluster.nodes[0].list("git"), Vec::<String>::new());
}
