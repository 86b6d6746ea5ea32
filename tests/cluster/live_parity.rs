//! Generates volume specs, mounts each through both the kubelet and Flexor in one pod, and checks
//! that the two look the same. `docs/reference/live-volumes.md` lists each difference that these tests
//! ignore.

use std::{collections::BTreeMap, fs, os::unix::fs::MetadataExt, path::Path};

use base64::{Engine, prelude::BASE64_STANDARD};
use fastrand::Rng;

use crate::{harness::*, live::claims, live_attributes::certificate};

const PODS: u64 = 10;
const SPECS_PER_POD: usize = 22;
const KEYS: [&str; 5] = ["a", "b.conf", ".hidden", "UPPER_case-1", "empty"];
const PATHS: [&str; 9] = [
    "a",
    "b.conf",
    "dir/x",
    "dir/y",
    "dir/deep/er/z",
    "./dot",
    "sp ace/é",
    "two//slashes",
    "x..y",
];

struct Generator {
    rng: Rng,
    signer: String,
    /// The explicit paths that this volume has not used yet. The API server refuses a duplicate
    /// path.
    paths: Vec<&'static str>,
}

impl Generator {
    fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.rng.usize(..choices.len())].clone()
    }

    fn mode(&mut self) -> Value {
        let any = self.rng.u32(..0o1000);
        self.pick(&[
            Value::Null,
            Value::Null,
            json!(0),
            json!(0o400),
            json!(0o777),
            json!(any),
        ])
    }

    fn items(&mut self, most: usize, mut item: impl FnMut(&mut Self) -> Value) -> Vec<Value> {
        let count = self.rng.usize(..=most).min(self.paths.len());
        (0..count)
            .map(|_| {
                merged(
                    item(self),
                    json!({"path": self.paths.pop(), "mode": self.mode()}),
                )
            })
            .collect()
    }

    fn keyed(&mut self, name_field: &str) -> Value {
        let optional = self.rng.bool();
        let name = self.pick(&["one", "two", "bare", "absent"][..3 + usize::from(optional)]);
        let keys = [&KEYS[..], if optional { &["absent"] } else { &[] }].concat();
        let items = if name == "bare" && !optional {
            vec![]
        } else {
            self.items(3, |own| json!({"key": own.pick(&keys)}))
        };
        json!({name_field: name, "optional": optional, "items": items})
    }

    fn downward(&mut self) -> Value {
        let fields = [
            "name",
            "namespace",
            "uid",
            "labels",
            "annotations",
            "labels['app']",
            "annotations['example.com/odd']",
            "labels['absent']",
        ];
        let item = |own: &mut Self| {
            if own.rng.bool() {
                return json!({"fieldRef": {"fieldPath": format!("metadata.{}", own.pick(&fields))}});
            }
            let resource = own.pick(&["cpu", "memory", "ephemeral-storage", "hugepages-2Mi"]);
            let divisor = own.pick(if resource == "cpu" {
                &["0", "1", "1m"][..]
            } else {
                &["0", "1", "1k", "1Ki", "1Mi", "1G"]
            });
            let resource = format!("{}.{resource}", own.pick(&["limits", "requests"]));
            json!({"resourceFieldRef": {"containerName": own.pick(&["main", "init"]), "resource": resource, "divisor": divisor}})
        };
        json!({"items": self.items(3, item)})
    }

    fn source(&mut self, index: usize) -> Value {
        let (signer, path) = (
            self.signer.clone(),
            self.pick(&["", "dir/"]).to_owned() + &format!("credential{index}"),
        );
        match self.rng.u8(..9) {
            0..=2 => json!({"secret": self.keyed("name")}),
            3 | 4 => json!({"configMap": self.keyed("name")}),
            5 | 6 => json!({"downwardAPI": self.downward()}),
            7 => {
                json!({"serviceAccountToken": {"path": path, "audience": self.pick(&["", "vault"]), "expirationSeconds": self.pick(&[600, 7200])}})
            }
            _ => json!({"clusterTrustBundle": merged(json!({"path": path}), self.pick(&[
                json!({"name": format!("{}:first", signer.replace('/', ":"))}),
                json!({"name": "absent", "optional": true}),
                json!({"signerName": signer, "labelSelector": {}}),
                json!({"signerName": signer, "labelSelector": {"matchLabels": {"name": "second"}}}),
                // Use another signer, because the kubelet's cache treats a missing selector and an
                // empty selector as the same.
                json!({"signerName": format!("{signer}-other"), "optional": true}),
            ]))}),
        }
    }

    fn volume(&mut self) -> (&'static str, Value) {
        self.paths = PATHS.to_vec();
        self.rng.shuffle(&mut self.paths);
        let (kind, source) = match self.rng.u8(..7) {
            0 => ("secret", self.keyed("secretName")),
            1 => ("configMap", self.keyed("name")),
            2 => ("downwardAPI", self.downward()),
            _ => (
                "projected",
                json!({"sources": (0..self.rng.usize(..5)).map(|index| self.source(index)).collect::<Vec<_>>()}),
            ),
        };
        (kind, merged(source, json!({"defaultMode": self.mode()})))
    }
}

fn create_sources(case: &Case, signer: &str) {
    for name in ["one", "two"] {
        let value = |key: &str| {
            if key == "empty" {
                String::new()
            } else {
                format!("{name} {key}\r\n\u{0}é")
            }
        };
        let binary = |key: &str| {
            BASE64_STANDARD.encode(
                [
                    value(key).as_bytes(),
                    &[0xff][..usize::from(key != "empty")],
                ]
                .concat(),
            )
        };
        let entries = |keys: &[&str], value: &dyn Fn(&str) -> String| {
            keys.iter()
                .map(|key| (key.to_string(), value(key)))
                .collect::<BTreeMap<_, _>>()
        };
        case.create("Secret", name, json!({"data": entries(&KEYS, &binary)}));
        case.create("ConfigMap", name, json!({"data": entries(&KEYS[1..], &value), "binaryData": entries(&KEYS[..1], &binary)}));
    }
    case.secret("bare", json!({}));
    case.config_map("bare", json!({}));
    let [a, b, c] = ["a", "b", "c"].map(|name| certificate(name).0);
    let other = format!("{signer}-other");
    for (signer, name, bundle) in [
        (signer, "first", format!("# a comment\n{a}{b}")),
        (signer, "second", format!("{b}\n{c}")),
        (&other, "first", a),
    ] {
        let body = json!({"metadata": {"labels": {"name": name}}, "spec": {"signerName": signer, "trustBundle": bundle}});
        case.create(
            "ClusterTrustBundle",
            &format!("{}:{name}", signer.replace('/', ":")),
            body,
        );
    }
}

/// Adds each entry under a path to `all`, with its type, mode, owner, group, and content or symlink
/// target.
fn describe(root: &Path, relative: &Path, generation: &str, all: &mut BTreeMap<String, String>) {
    let path = root.join(relative);
    let stat = path.symlink_metadata().unwrap();
    let detail = if stat.is_symlink() {
        fs::read_link(&path).unwrap().display().to_string()
    } else if stat.is_file() {
        comparable(&fs::read(&path).unwrap())
    } else {
        fs::read_dir(&path).unwrap().for_each(|entry| {
            describe(
                root,
                &relative.join(entry.unwrap().file_name()),
                generation,
                all,
            )
        });
        String::new()
    };
    let entry = format!("{:o} {}:{} {detail}", stat.mode(), stat.uid(), stat.gid());
    all.insert(
        relative
            .display()
            .to_string()
            .replace(generation, "..GENERATION"),
        entry.replace(generation, "..GENERATION"),
    );
}

fn comparable(content: &[u8]) -> String {
    let text = content.escape_ascii().to_string();
    if text.starts_with("eyJ") {
        let claims = claims(&text);
        let life = claims["exp"].as_i64().unwrap() - claims["iat"].as_i64().unwrap();
        format!(
            "{life} {}",
            merged(
                claims,
                json!({"exp": null, "iat": null, "nbf": null, "jti": null})
            )
        )
    } else if text.starts_with("-----BEGIN") {
        let mut certificates: Vec<&str> = text
            .split_inclusive("-----END CERTIFICATE-----\\n")
            .collect();
        certificates.sort_unstable();
        certificates.concat()
    } else {
        text.split("\\n")
            .filter(|line| !line.starts_with("kubernetes.io/config."))
            .collect::<Vec<_>>()
            .join("\\n")
    }
}

#[test]
fn generated_volumes_match_the_kubelets() {
    let case = Case::new("parity");
    let signer = format!("example.com/{}", case.name);
    create_sources(&case, &signer);
    for seed in 0..PODS {
        let mut generator = Generator {
            rng: Rng::with_seed(seed),
            signer: signer.clone(),
            paths: vec![],
        };
        let specs: Vec<_> = (0..SPECS_PER_POD).map(|_| generator.volume()).collect();
        let mut volumes = vec![];
        for (n, (kind, source)) in specs.iter().enumerate() {
            volumes.push(volume(&format!("native{n}"), kind, source.clone()));
            volumes.extend(live(&format!("live{n}"), kind, source.clone(), json!({})));
        }
        let mut main = case.container(&volumes);
        volumes.push(volume("nested", "emptyDir", json!({})));
        for (n, point) in [
            (0, "mounted"),
            (0, "mounted/within"),
            (1, "dir/mounted"),
            (2, "two"),
        ] {
            let mounts = ["native", "live"]
                .map(|way| json!({"name": "nested", "mountPath": format!("/{way}{n}/{point}")}));
            main["volumeMounts"].as_array_mut().unwrap().extend(mounts);
        }
        main["resources"] =
            json!({"requests": {"cpu": "33m", "memory": "1500k"}, "limits": {"memory": "200Mi"}});
        let init = json!({"name": "init", "command": ["true"], "resources": {"limits": {"cpu": "1100m", "ephemeral-storage": "1G"}, "requests": {"cpu": "1m"}}});
        let mut init = merged(case.container(&[]), init);
        let context = [
            json!({}),
            json!({"fsGroup": 2000}),
            json!({"runAsUser": 1000}),
            json!({"runAsUser": 1000, "fsGroup": 2000}),
        ];
        init["securityContext"] = json!({"runAsUser": (seed % 3 == 0).then_some(1001)});
        let annotations = json!({"example.com/odd": "\"q\" \\ \n\t\u{7}\u{1b}\u{7f}\u{a0}\u{ad}é世😀\u{e0001}\u{fffd}", "empty": ""});
        let metadata = json!({"labels": {"app": "web", "app.x/y": "z", "app-2": ""}, "annotations": annotations});
        let spec = json!({"securityContext": context[seed as usize % 4], "containers": [main], "initContainers": [init]});
        let pod = case
            .launch(
                &format!("seed{seed}"),
                NODES[seed as usize % 2],
                &volumes,
                json!({"metadata": metadata, "spec": spec}),
            )
            .running();

        let folders = pod.node.path(&format!(
            "{}/pods/{}/volumes",
            pod.node.kubelet_root, pod.uid
        ));
        for (n, (kind, source)) in specs.iter().enumerate() {
            let plugin = kind.replace("API", "-api").to_lowercase();
            let [native, live] = [
                format!("kubernetes.io~{plugin}/native{n}"),
                format!("kubernetes.io~csi/live{n}/mount"),
            ]
            .map(|folder| {
                let (root, mut all) = (folders.join(folder), BTreeMap::new());
                describe(
                    &root,
                    Path::new(""),
                    fs::read_link(root.join("..data"))
                        .unwrap()
                        .to_str()
                        .unwrap(),
                    &mut all,
                );
                all
            });
            assert_eq!(live, native, "seed {seed}, volume {n}: {kind} {source}");
        }
        api::delete("Pod", &case.name, &pod.name);
    }
}

#[test]
fn a_watcher_sees_the_kubelets_order_of_events() {
    let case = Case::new("inotify");
    case.config_map("app", json!({"kept": "1", "removed": "1"}));
    let source = json!({"sources": [{"configMap": {"name": "app"}}]});
    let volumes = [
        &live("live", "projected", source.clone(), json!({}))[..],
        &[volume("native", "projected", source)],
    ]
    .concat();
    let pod = case.run("user", NODE1, &volumes);
    let logs = [pod.target("live"), pod.target("native").replace("~csi", "~projected").replace("/mount", "")].map(|folder| {
        let log = format!("/run/{}-{}", case.name, folder.len());
        NODE1.run(&format!("timeout 120 inotifywait -m -e create,move,delete --format '%e %f' {folder} >{log} 2>&1 &"));
        until(|| NODE1.read(&log).unwrap_or_default(), |log| log.contains("established"));
        log
    });
    case.edit(
        "ConfigMap",
        "app",
        json!({"kept": "2", "removed": null, "added": "1"}),
    );
    let [live, native] = logs.map(|log| {
        let synced = || {
            case.patch(
                "Pod",
                "user",
                json!({"metadata": {"annotations": {"sync": fastrand::u32(..).to_string()}}}),
            );
            NODE1.read(&log).unwrap()
        };
        until(synced, |log| log.contains("DELETE,ISDIR")).replace(|c: char| c.is_ascii_digit(), "")
    });
    assert_eq!(live, native);
    assert_has(
        &live,
        "MOVED_TO ..data\nCREATE added\nDELETE removed\nDELETE,ISDIR",
    );
}

#[test]
fn a_trust_bundle_is_live() {
    let case = Case::new("bundle");
    let [first, second] = ["first", "second"].map(|name| certificate(name).0);
    case.create(
        "ClusterTrustBundle",
        &case.name,
        json!({"spec": {"trustBundle": first}}),
    );
    let pod = case.run(
        "user",
        NODE1,
        &live(
            "ca",
            "projected",
            json!({"sources": [{"clusterTrustBundle": {"name": case.name, "path": "ca.crt"}}]}),
            json!({}),
        ),
    );
    case.patch(
        "ClusterTrustBundle",
        &case.name,
        json!({"spec": {"trustBundle": second}}),
    );
    pod.shows("/ca/ca.crt", second.trim_end());
}
