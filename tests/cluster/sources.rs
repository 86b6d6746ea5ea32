//! Tests drivers that come from web servers or images, that have extra files, or that another
//! installer put on the node.

use axum::response::IntoResponse;
use http::{StatusCode, header};

use crate::harness::{drivers::*, servers::*, *};

fn own_architecture() -> String {
    text(&api::get("Node", "", "node1")["metadata"]["labels"]["kubernetes.io/arch"])
}

fn from(kind: &str, source: Value) -> Value {
    json!({"source": {"script": null, kind: source}})
}

fn installed(driver: &Driver) -> [String; 2] {
    NODES.map(|node| node.read(&driver.file_on(node)).unwrap_or_default())
}

#[test]
fn a_download_is_chosen_by_architecture_fetched_once_and_rolled_back_to_when_gone() {
    let (case, web) = (Case::new("http"), WebServer::start());
    let [one, two] = ["# one", "# two"].map(|version| script(version, BIND));
    let wrong = merged(web.offer("wrong", b"wrong"), json!({"arch": "s390x"}));
    let first = from(
        "http",
        json!([
            wrong,
            web.offer("any", b"wrong"),
            merged(
                web.offer("one", one.as_bytes()),
                json!({"arch": own_architecture()})
            )
        ]),
    );
    let driver = case.declare("share", "", first.clone()).ready();
    assert_eq!(
        (installed(&driver), web.withdraw("one")),
        ([one.clone(), one.clone()], 2)
    );

    let packed = archive(&[
        ("v2/README", "text"),
        ("v2/bin/real", &two),
        ("v2/share", "->bin/real"),
    ]);
    let second = merged(
        web.offer("two.tar.gz", &packed),
        json!({"path": "v2/share"}),
    );
    web.withdraw("two.tar.gz");
    driver.edit(from("http", json!([second])));
    assert_has(
        &driver.message("SourceNotFound"),
        "/two.tar.gz was not found (404)",
    );
    assert_eq!(installed(&driver), [one.as_str(); 2]);
    web.offer("two.tar.gz", &packed);
    driver.reports("Probed");
    assert_eq!(installed(&driver), [two.as_str(); 2]);

    driver.edit(merged(
        json!({"requires": ["sh"]}),
        json!({"source": {"http": first["source"]["http"]}}),
    ));
    driver.reports("Probed");
    NODE1.run(&format!("rm {}", driver.file_on(NODE1)));
    becomes(|| installed(&driver), [one.as_str(); 2]);
    assert_eq!(web.withdraw("one"), 2);
}

#[test]
fn a_file_is_taken_from_the_right_image_and_a_tag_stays_at_its_digest() {
    let (case, registry) = (Case::new("image"), Registry::start());
    let (good, own) = (script("# layered", BIND), own_architecture());
    let base = archive(&[
        ("bin", "->usr/bin"),
        ("usr/bin/driver", "outdated"),
        ("opt/deleted", &good),
    ]);
    let layers = vec![
        base,
        archive(&[("usr/bin/driver", &good)]),
        archive(&[("opt/.wh.deleted", "")]),
    ];
    registry.push(
        "v1",
        &[
            ("s390x", vec![archive(&[("bin/driver", "foreign")])]),
            (&own, layers),
        ],
    );
    registry.push(
        "foreign",
        &[("s390x", vec![archive(&[("bin/driver", "foreign")])])],
    );
    let image = |tag: &str, path: &str| {
        from(
            "image",
            json!({"reference": format!("{}/vendor/installer:{tag}", registry.open), "path": path, "plainHTTP": true}),
        )
    };

    let driver = case
        .declare("share", "", image("v1", "/bin/driver"))
        .ready();
    registry.push("v1", &[(&own, vec![archive(&[("bin/driver", "moved")])])]);
    driver.edit(json!({"requires": ["sh"]}));
    driver.reports("Probed");
    for (tag, path, reason) in [
        ("v1", "/opt/deleted", "PathMissing"),
        ("absent", "/bin/driver", "SourceNotFound"),
        ("foreign", "/bin/driver", "ArchitectureMissing"),
        ("foreign-s390x", "/bin/driver", "ArchitectureMissing"),
    ] {
        driver.edit(image(tag, path));
        driver.reports(reason);
        assert_eq!(installed(&driver), [good.as_str(); 2]);
    }
    let earlier = image("v1", "/bin/driver");
    drop(registry);
    driver.edit(earlier);
    driver.reports("Probed");
}

#[test]
fn an_index_may_be_nested_or_name_no_platform_or_several_variants() {
    let (case, registry) = (Case::new("indexes"), Registry::start());
    let (good, own) = (
        script("", BIND),
        json!({"os": "linux", "architecture": own_architecture()}),
    );
    let image = |platform: &Value, content: &str| {
        registry.push_image("any", platform, &[archive(&[("driver", content)])])
    };
    let listed = |platform: Value, content: &str| {
        merged(image(&platform, content), json!({"platform": platform}))
    };
    let index = |tag: &str, manifests: &[Value]| {
        registry.push_manifest(tag, "index", json!({"manifests": manifests}))
    };
    let variant = |name: &str| merged(own.clone(), json!({"variant": name}));
    index("nested", &[index("inner", &[listed(own.clone(), &good)])]);
    index(
        "no-platform",
        &[
            image(&json!({"os": "linux", "architecture": "s390x"}), "foreign"),
            image(&own, &good),
        ],
    );
    index(
        "variants",
        &[
            listed(variant("v4"), "for newer processors"),
            listed(variant("v2"), &good),
        ],
    );
    let drivers = ["nested", "no-platform", "variants"].map(|tag| {
        let reference = format!("{}/vendor/installer:{tag}", registry.open);
        case.declare(
            tag,
            "",
            from(
                "image",
                json!({"reference": reference, "path": "/driver", "plainHTTP": true}),
            ),
        )
    });
    drivers
        .into_iter()
        .for_each(|driver| assert_eq!(installed(&driver.ready()), [good.as_str(); 2]));
}

#[test]
fn a_guarded_registry_needs_its_authority_and_a_granted_pull_secret() {
    let (case, registry) = (Case::new("guarded"), Registry::start());
    registry.push(
        "v1",
        &[(
            &own_architecture(),
            vec![archive(&[("driver", &script("", BIND))])],
        )],
    );
    let image = |more| json!({"source": {"image": more}});
    let driver = case.declare(
        "share",
        "",
        from("image", json!({"reference": format!("{}/vendor/installer:v1", registry.authenticated), "path": "/driver"})),
    );
    assert_has(&driver.message("SourceUnreachable"), "certificate");
    driver.edit(image(json!({"caBundle": registry.ca_certificate})));
    driver.reports("CredentialsRefused");

    let name = &case.name;
    let create = |password| {
        kubectl(&format!(
            "-n flexor-system create secret docker-registry {name} --docker-server {} --docker-username robot --docker-password {password}",
            registry.authenticated
        ))
    };
    create("wrong");
    driver.edit(image(json!({"pullSecret": name})));
    assert_has(
        &driver.message("PullSecretUnusable"),
        "with a Role in flexor-system",
    );
    kubectl(&format!(
        "-n flexor-system create role {name} --verb get --resource secrets --resource-name {name}"
    ));
    kubectl(&format!(
        "-n flexor-system create rolebinding {name} --role {name} --serviceaccount flexor-system:flexor-agent --serviceaccount flexor-system:flexor-controller"
    ));
    driver.reports("CredentialsRefused");
    kubectl(&format!("-n flexor-system delete secret {name}"));
    create("s3cret");
    driver.reports("Probed");
    kubectl(&format!(
        "-n flexor-system delete secret,role,rolebinding {name}"
    ));
}

#[test]
fn a_mirror_with_bearer_tokens_stands_in_for_a_registry_that_is_out_of_reach() {
    let (case, registry) = (Case::new("mirror"), Registry::start());
    registry.push(
        "v1",
        &[(
            &own_architecture(),
            vec![archive(&[("driver", &script("", BIND))])],
        )],
    );
    let tokens = serve(|request| {
        if request.uri().query() == Some("scope=repository%3Ax%3Apull&service=mirror") {
            r#"{"token":"granted"}"#
        } else {
            "{}"
        }
        .into_response()
    });
    let open = registry.open.clone();
    let mirror = serve(move |request| {
        match request
            .headers()
            .get(header::AUTHORIZATION)
            .is_some_and(|given| given == "Bearer granted")
        {
            true => axum::response::Redirect::temporary(&format!(
                "http://{open}{}",
                request.uri().path().replace("/cache", "")
            ))
            .into_response(),
            false => {
                let challenge = format!(
                    r#"Bearer realm="http://{tokens}/token",service="mirror",scope="repository:x:pull""#
                );
                (
                    StatusCode::UNAUTHORIZED,
                    [(header::WWW_AUTHENTICATE, challenge)],
                )
                    .into_response()
            }
        }
    });
    let mirrors = [format!("{ADDRESS}:1"), format!("http://{mirror}/cache")];
    case.declare(
        "share",
        "",
        from("image", json!({"reference": format!("{ADDRESS}:2/vendor/installer:v1"), "path": "driver", "mirrors": mirrors})),
    )
    .ready();
}

#[test]
fn a_download_trusts_the_hosts_authorities() {
    let (case, registry) = (Case::new("host-ca"), Registry::start());
    let source =
        json!([{"url": format!("https://{}/v2/", registry.authenticated), "sha256": sha256(b"")}]);
    let driver = case.declare(
        "share",
        "",
        merged(
            from("http", source),
            json!({"nodeSelector": {"matchLabels": {"kubernetes.io/hostname": "node1"}}}),
        ),
    );
    assert_has(&driver.message("SourceUnreachable"), "certificate");
    std::fs::write(
        NODE1.path(&format!("/etc/ssl/certs/{}.pem", case.name)),
        &registry.ca_certificate,
    )
    .unwrap();
    // The server can refuse the credentials only after the client has trusted its certificate.
    driver.reports("CredentialsRefused");
}

#[test]
fn files_go_beside_the_driver_and_first_on_its_path() {
    let (case, web) = (Case::new("files"), WebServer::start());
    let tool = |word: &str| format!("#!/bin/sh\necho {word}\n");
    let files = json!([{"name": "shipped-tool", "source": {"http": [web.offer("tool", tool("fetched").as_bytes())]}}, {"name": "uname", "source": {"script": tool("first")}}]);
    let uses = r#"mount) case $2 in /var/lib/flexor/*) shipped-tool; uname ;; *) "$(dirname "$0")/shipped-tool" ;; esac >>"$home/data/seen" ;;"#;
    // The driver is named `mount` and also runs the command `mount`, which must not resolve to the
    // driver itself.
    let driver = case
        .declare(
            "mount",
            &script(uses, BIND),
            json!({"files": files, "requires": ["shipped-tool"]}),
        )
        .ready();
    assert_has(
        &text(&driver.get()["status"]["warnings"][0]),
        "cannot put its files on PATH",
    );
    let pod = case.run(
        "user",
        NODE2,
        &[driver.inline("a", json!({})), driver.native("b", json!({}))],
    );
    assert_eq!(pod.exec("sort /a/seen"), "fetched\nfetched\nfirst");
    pod.delete();

    let folder = format!("{}/{}", NODE2.plugin_folder, driver.folder());
    driver.edit(json!({"files": [files[0]]}));
    driver.reports("Probed");
    assert_eq!(NODE2.list(&folder), ["mount", "shipped-tool"]);
    let clash = json!({"spec": {"files": [{"name": "mount", "source": {"script": "x"}}]}});
    assert_has(
        &api::patch("FlexDriver", "", &driver.resource, clash).unwrap_err(),
        "the driver's own name",
    );
    case.delete("FlexDriver", &driver.resource);
    assert!(!NODE2.path(&folder).exists());
}

#[test]
fn a_preinstalled_driver_is_served_followed_and_never_touched() {
    let case = Case::new("theirs");
    let driver = case.declare("share", "", from("preinstalled", json!({})));
    assert_has(&driver.message("NotInstalled"), "run its installer");
    let install = |node: Node, content: &str| {
        let file = driver.file_on(node);
        std::fs::write(node.path(&format!("/run/{}", case.name)), content).unwrap();
        node.run(&format!(
            "install -D /run/{} {file}.new; mv {file}.new {file}",
            case.name
        ));
    };
    NODES.into_iter().for_each(|node| {
        install(
            node,
            &script(r#"mount) echo "$0" >"$home/data/path" ;;"#, BIND),
        )
    });
    driver.reports("Probed");
    let pod = case.run("user", NODE1, &[driver.inline("data", json!({}))]);
    pod.shows("/data/path", &driver.file_on(NODE1));
    pod.delete();

    let broken = script("init) fail 'a bad update' ;;", "");
    install(NODE1, &broken);
    assert_has(&driver.message("InitFailed"), "a bad update");
    case.delete("FlexDriver", &driver.resource);
    assert_eq!(installed(&driver)[0], broken);
    NODES.iter().for_each(|node| {
        drop(node.run(&format!("rm -r {}/{}", node.plugin_folder, driver.folder())))
    });
}
