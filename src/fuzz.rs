//! Gives arbitrary bytes to each of the project's parsers, and checks what must hold for any input.
//! The targets in `fuzz/` call these functions, and a test replays their seeds.

#![allow(
    clippy::unwrap_used,
    reason = "a panic is how a fuzz target reports a fault"
)]

use std::{
    fs,
    io::Write,
    path::{Component, Path},
};

use flexor_api::Amount;

use crate::{
    controller::secret_name,
    drivers::fetch::archive::{self, Layer},
    host::{kubelet, mount::mountinfo},
    protocol::{
        commands::output,
        flex::reply::{self, Status},
    },
    state::{
        format,
        layout::Layout,
        record_files::Record,
        volume::{Device, DiskUse, Publication, Reattachment},
    },
    volumes::{File, FilePath, Payload, Renderer},
};

/// Splits the input into two texts at a line of three dashes.
fn halves(bytes: &[u8]) -> (String, String) {
    let text = String::from_utf8_lossy(bytes);
    let (first, second) = text.split_once("\n---\n").unwrap_or((&text, ""));
    (first.to_owned(), second.to_owned())
}

/// The input is a driver's stdout and its stderr, or a command's `FLEXOR_OUTPUT`.
pub fn replies(bytes: &[u8]) {
    let mut keys = output::parse(bytes).unwrap_or_default().into_keys();
    assert!(keys.all(|key| !key.is_empty() && !key.contains(['=', '\n'])));
    let (stdout, stderr) = halves(bytes);
    reply::find(&stdout, &stderr, false);
    reply::find(&stdout, &stderr, true);
    // Whatever came before, a clean last line decides.
    let stdout = format!("{stdout}\n\u{1}\n{{\"status\":\"Success\"}}");
    let found = reply::find(&stdout, &stderr, true);
    assert_eq!(found.unwrap().unwrap().status, Status::Success);
}

pub fn mountinfo(bytes: &[u8]) {
    const LINE: &[u8] = b"36 35 98:0 / /my\\040disk rw shared:1 - ext4 /dev/a rw\n";
    let last = |table: &[u8]| mountinfo::parse(table, |_| true).unwrap().pop();
    // A damaged line must not affect the next line.
    assert_eq!(last(&[bytes, b"\n", LINE].concat()), last(LINE));
}

pub fn records(bytes: &[u8]) {
    fn round_trip<R: Record>(bytes: &[u8]) {
        let again = |bytes: &[u8]| Some(format::encode(&format::decode::<R>(bytes).ok()?).unwrap());
        if let Some(written) = again(bytes) {
            assert_eq!(again(&written), Some(written));
        }
    }
    round_trip::<Publication>(bytes);
    round_trip::<Device>(bytes);
    round_trip::<DiskUse>(bytes);
    round_trip::<Reattachment>(bytes);
}

/// The input is a template, and the content of the file `value`.
pub fn templates(bytes: &[u8]) {
    const SIZE_CAP: usize = 2048;
    const SECRET: &str = "\u{1f511}\u{1f510}\u{1f512}\u{1f513}";
    let (template, value) = halves(bytes);
    let files = [
        ("out.tmpl", &*template),
        ("value", &value),
        ("dir/secret", SECRET),
    ];
    let file = |(path, content): (&str, &str)| {
        let content = content.to_owned().into();
        (
            FilePath::new(path).unwrap(),
            File {
                content,
                ..File::default()
            },
        )
    };
    let mut payload: Payload = files.into_iter().map(file).collect();
    let renderer = Renderer {
        suffix: ".tmpl",
        size_cap: SIZE_CAP,
        last_good: &Payload::new(),
        is_confidential: &|_| true,
    };
    let errors = renderer.apply(&mut payload);
    assert!(!format!("{errors:?}").contains(SECRET));
    assert_eq!(payload.contains_key("out"), errors.is_empty());
    if let Some(output) = payload.get("out") {
        assert!(output.content.len() <= SIZE_CAP);
        assert!(template.contains("{{") || output.content == template);
    }
}

/// The input is a file's path in a live volume, and a CSI target below the kubelet's root. It is also a
/// StorageClass's template for a Secret's name, and the claim's annotation `a`.
pub fn paths(bytes: &[u8]) {
    let stays_inside = |path: &Path| {
        path.components()
            .all(|part| matches!(part, Component::Normal(_)))
    };
    let text = String::from_utf8_lossy(bytes);
    if let Ok(path) = FilePath::new(&text) {
        assert!(stays_inside(path.as_ref()) && !path.top().starts_with(".."));
        assert_eq!(FilePath::new(path.as_str()).unwrap(), path);
    }
    let (template, annotation) = halves(bytes);
    let claim = serde_json::json!({"metadata": {"name": "data", "namespace": "shop", "annotations": {"a": annotation}}});
    let claim = serde_json::from_value(claim).unwrap();
    if let Ok(secret) = secret_name("${pvc.namespace}", &template, &claim, "pvc-1") {
        // The name becomes a part of a URL's path.
        assert!(stays_inside(secret.name.as_ref()) && !secret.name.contains(['/', '?', '#', '%']));
    }
    let layout = Layout {
        state: "/nonexistent/state".into(),
        run: "/nonexistent/run".into(),
        kubelet_root: "/nonexistent/kubelet".into(),
        eviction: vec![],
        cgroups: Default::default(),
    };
    if let Ok(target) = layout.target(&format!("/nonexistent/kubelet/{text}")) {
        assert!(stays_inside(
            target.path.strip_prefix(&layout.kubelet_root).unwrap()
        ));
        // Both become names of folders in the state folder.
        for name in [&target.pod_uid, &target.name].map(Path::new) {
            assert!(stays_inside(name) && name.components().count() == 1);
        }
    }
}

/// Compares the exact arithmetic with floating point.
pub fn quantities(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    assert!(Amount::parse_size(&text).is_none_or(|size| size >= 0));
    let Ok(amount) = text.parse::<Amount>() else {
        return;
    };
    let binary = ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"].into_iter().zip(1..);
    let decimal = ["n", "u", "m", "", "k", "M", "G", "T", "P", "E"]
        .into_iter()
        .zip(-3..);
    let expected = binary
        .map(|(suffix, power)| (suffix, 1024_f64.powi(power)))
        .chain(decimal.map(|(suffix, power)| (suffix, 1000_f64.powi(power))))
        .find_map(|(suffix, factor)| Some(text.strip_suffix(suffix)?.parse::<f64>().ok()? * factor))
        .unwrap()
        .min(i64::MAX as f64);
    let error = (amount.units() as f64 - expected).abs();
    assert!(error <= 1.0 + expected * 1e-9, "{text} gives {amount:?}");
}

fn as_file(bytes: &[u8]) -> fs::File {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(bytes).unwrap();
    file
}

/// Builds a layer from lines of a type, a path and a link's target. Mutation alone would rarely get
/// past a header's checksum.
fn layer_of(lines: &str) -> Option<Layer> {
    let mut builder = tar::Builder::new(vec![]);
    for line in lines.lines() {
        let mut words = line.split(' ').map(str::as_bytes);
        let (kind, path) = (*words.next()?.first()?, words.next()?);
        let mut header = tar::Header::new_gnu();
        header.set_entry_type(tar::EntryType::new(kind));
        header
            .as_old_mut()
            .name
            .get_mut(..path.len())?
            .copy_from_slice(path);
        header
            .set_link_name_literal(words.next().unwrap_or_default())
            .ok()?;
        header.set_size(line.len() as u64);
        header.set_cksum();
        builder.append(&header, line.as_bytes()).ok()?;
    }
    Layer::index(as_file(&builder.into_inner().ok()?), 1 << 20).ok()
}

/// The input is a download, and also the description of an upper and a lower layer of an image.
pub fn archives(bytes: &[u8]) {
    let _ = archive::single_file(as_file(bytes));
    let _ = archive::file_of_archive(as_file(bytes), "bin/driver");
    let (upper, lower) = halves(bytes);
    let layers: Vec<Layer> = [&upper, &lower]
        .into_iter()
        .map_while(|lines| layer_of(lines))
        .collect();
    if let Ok(Some(content)) = archive::find(&layers, "bin/driver") {
        // Each entry holds its own line, so this shows that the whole of one entry was read.
        assert!(
            upper
                .lines()
                .chain(lower.lines())
                .any(|line| line.as_bytes() == content)
        );
    }
}

/// The input is the kubelet's arguments, one on a line, and its config file. k3s gets the same file.
pub fn kubelet_config(bytes: &[u8]) {
    let (arguments, config) = halves(bytes);
    let root = tempfile::tempdir().unwrap();
    for path in [
        "config.yaml",
        "etc/rancher/k3s/config.yaml",
        "var/lib/rancher/k3s/agent/kubelet.kubeconfig",
    ] {
        let path = root.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, &config).unwrap();
    }
    // The last flag wins, so the input cannot name a file outside the temporary folder.
    let own_files = ["--config=/config.yaml", "--config-dir=/none"];
    let arguments: Vec<&str> = arguments.lines().chain(own_files).collect();
    for hints in [
        kubelet::from_command_line(&arguments, Path::new("/"), root.path()),
        kubelet::from_k3s(root.path()).unwrap(),
    ] {
        assert!(hints.root.unwrap().is_absolute() && hints.plugin_dir.unwrap().is_absolute());
    }
}

#[test]
fn each_target_passes_its_seeds() {
    type Target = fn(&[u8]);
    let targets: [(&str, Target); 8] = [
        ("archives", archives),
        ("kubelet_config", kubelet_config),
        ("mountinfo", mountinfo),
        ("paths", paths),
        ("quantities", quantities),
        ("records", records),
        ("replies", replies),
        ("templates", templates),
    ];
    let fuzz = Path::new(env!("CARGO_MANIFEST_DIR")).join("fuzz");
    assert_eq!(
        fs::read_dir(fuzz.join("fuzz_targets")).unwrap().count(),
        targets.len()
    );
    for (name, target) in targets {
        for seed in fs::read_dir(fuzz.join("seeds").join(name)).unwrap() {
            let seed = seed.unwrap().path();
            println!("{}", seed.display());
            target(&fs::read(seed).unwrap());
        }
    }
}
