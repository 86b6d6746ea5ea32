//! Tests the ready-made driver `flexor/git`.

use axum::response::IntoResponse;
use base64::{Engine, prelude::BASE64_STANDARD};
use http::{StatusCode, header};

use crate::{
    disruptive::Undo,
    harness::{servers::*, *},
    ready_made::*,
};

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
            (
                with(json!({"repository": "git://10.96.1.2:1/site.git"})),
                "Connection refused",
            ),
            (
                with(json!({"revision": "absent"})),
                "has no revision 'absent'",
            ),
        ],
    );
    assert_a_branch_is_followed(&case, &root);
    assert_ssh_needs_the_key_and_the_known_host(&case, &root);
    api::delete("Pod", &case.name, "");
    becomes(
        || NODES.map(|node| node.list("/var/lib/flexor-git").len()),
        [0; 2],
    );
}

fn with_secret(volume: Value, secret: &str) -> Value {
    merged(
        volume,
        json!({"csi": {"nodePublishSecretRef": {"name": secret}}}),
    )
}

fn assert_a_branch_is_followed(case: &Case, root: &str) {
    let commit = |script: &str| {
        NODE2.run(&format!(
            "cd {root}/site.git; {script}; git add -A; git commit -qm more"
        ))
    };
    commit("git checkout -qb live; echo 1 | tee a b >'old name'");
    let followed = |(name, directory)| {
        let options = json!({"repository": "git://10.96.1.2/site.git", "revision": "live", "directory": directory, "flexor.dev/refresh-seconds": "10"});
        with_secret(
            merged(inline("git", options), json!({"name": name})),
            "poke",
        )
    };
    case.secret("poke", json!({}));
    let pod = case.run(
        "follower",
        NODE1,
        &[("top", "."), ("deep", "./x/site/")].map(followed),
    );
    assert_eq!(
        pod.exec("cat /top/a /deep/x/site/b; ls /top | xargs"),
        "1\n1\na b old name page"
    );
    // A reader that is inside a tree keeps it, and a link that the pod plants leads nowhere on the node.
    let old_tree = pod.exec(&format!("ln -s {root} /top/new; readlink -f /deep/x/site"));
    commit("echo 2 | tee a b >new; rm 'old name'");
    pod.shows("/top/a /top/new /deep/x/site/b", "2\n2\n2");
    assert_eq!(pod.exec(&format!("cat {old_tree}/a {old_tree}/b")), "1\n1");
    becomes(|| pod.exec("ls /top | xargs"), "a b new page");

    // A change to the Secret saves the wait for the schedule.
    commit("echo 3 >a");
    case.edit("Secret", "poke", json!({"round": "third"}));
    pod.shows("/top/a /deep/x/site/a", "3\n3");
    becomes(
        || pod.exec("ls -d /deep/..[0-9a-f][0-9a-f][0-9a-f][0-9a-f]* | wc -l"),
        "2",
    );
    NODE2.run(&format!(
        "cd {root}/site.git; git checkout -q main; git branch -qD live"
    ));
    case.edit("Secret", "poke", json!({"round": "fourth"}));
    assert_has(&pod.event("RefreshFailed"), "couldn't find remote ref live");
    assert_eq!(pod.exec("cat /top/a"), "3");
}

fn assert_ssh_needs_the_key_and_the_known_host(case: &Case, root: &str) {
    // The server has a home of its own, so that the machine's is not touched.
    let start = format!(
        r#"cd {root}; mkdir -p home/.ssh; chmod 700 home; dropbearkey -t ed25519 -f host >/dev/null 2>&1
        for key in key other; do ssh-keygen -q -t ed25519 -N '' -f $key; done; cp key.pub home/.ssh/authorized_keys
        echo 'root:x:0:0::{root}/home:/bin/sh' >passwd; : >shadow
        timeout 600 unshare --mount --propagation slave sh -c 'mount --bind passwd /etc/passwd; mount --bind shadow /etc/shadow
          exec dropbear -F -s -r host -P dropbear.pid -p 10.96.1.2:2222' >/dev/null 2>&1 & echo $! >ssh-pid"#
    );
    let _server = Undo::after(NODE2, &start, &format!("kill $(cat {root}/ssh-pid)"));
    let read = |file| NODE2.run(&format!("cat {root}/{file}"));
    let known = until(
        || NODE2.try_run("ssh-keyscan -t ed25519 -p 2222 10.96.1.2 2>/dev/null | grep ssh-ed"),
        Result::is_ok,
    )
    .unwrap();
    let with = |name: &str, secret: Value| {
        case.secret(
            name,
            merged(
                json!({"ssh-privatekey": read("key").replace('\n', "\r\n"), "known_hosts": known}),
                secret,
            ),
        );
        with_secret(
            inline(
                "git",
                json!({"repository": format!("ssh://root@10.96.1.2:2222{root}/site.git"), "revision": "v1"}),
            ),
            name,
        )
    };
    assert_eq!(
        case.run("ssh", NODE1, &[with("ssh", json!({}))])
            .exec("cat /data/site/page"),
        "first"
    );
    assert_all_refused(
        case,
        vec![
            (
                with("stranger", json!({"ssh-privatekey": read("other")})),
                "Permission denied",
            ),
            (
                with(
                    "impostor",
                    json!({"known_hosts": format!("[10.96.1.2]:2222 {}", read("other.pub"))}),
                ),
                "Host key verification failed",
            ),
            (
                with("unknown", json!({"known_hosts": null})),
                "has no known_hosts",
            ),
            (
                with_secret(
                    inline("git", json!({"repository": "git@127.0.0.1:site.git"})),
                    "ssh",
                ),
                "Connection refused",
            ),
        ],
    );
}
