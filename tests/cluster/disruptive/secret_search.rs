//! Searches objects, journals and the nodes' files for a secret that must be in none.

use base64::{Engine, prelude::BASE64_STANDARD_NO_PAD};

use super::*;

fn forms_of(secret: &str) -> [String; 2] {
    [secret.to_owned(), BASE64_STANDARD_NO_PAD.encode(secret)]
}

/// Returns the folders in which Flexor, the kubelet and the container runtime write.
fn folders_of(node: Node) -> [&'static str; 3] {
    ["/var/lib/flexor", "/var/log", node.kubelet_root]
}

fn log_folder_of(node: Node) -> String {
    lab_folder().join(node.name).display().to_string()
}

/// Returns each kind of object, journal and file that contains the secret, in plain text or base64.
pub fn places_containing(case: &Case, secret: &str) -> Vec<String> {
    let forms = forms_of(secret);
    let mut texts = Vec::from(
        [("Event", &*case.name), ("FlexNode", ""), ("FlexDriver", "")].map(|(kind, namespace)| {
            (
                kind.to_owned(),
                json!(api::list(kind, namespace, "")).to_string(),
            )
        }),
    );
    texts.push(("journal".to_owned(), NODE2.run("journalctl --no-pager")));
    texts.retain(|(_, text)| forms.iter().any(|form| text.contains(form)));
    let files = NODES.map(|node| {
        let folders = format!(
            "{}/ {}/*.log",
            folders_of(node).join("/ "),
            log_folder_of(node)
        );
        node.run(&format!(
            "grep -rlF -D skip -e {} -e {} {folders} 2>/dev/null || :",
            forms[0], forms[1]
        ))
    });
    texts
        .into_iter()
        .map(|(place, _)| place)
        .chain(files.iter().flat_map(|found| found.lines().map(Into::into)))
        .collect()
}

/// Checks that the search finds a planted secret. The search ignores files that vanish while it
/// runs, so it could otherwise pass without reading any file.
pub fn assert_search_finds_planted_secret(case: &Case) {
    let decoy = format!("decoy-{:x}", fastrand::u128(..));
    let forms = forms_of(&decoy);
    let about = json!({"kind": "Namespace", "namespace": case.name, "name": case.name});
    case.create(
        "Event",
        "planted",
        json!({"involvedObject": about, "message": forms[0]}),
    );
    NODE2.run(&format!("echo {} | systemd-cat", forms[1]));
    let (mut expected, mut planted) = (vec!["Event".to_owned(), "journal".to_owned()], vec![]);
    for (node, form) in NODES.into_iter().zip(&forms) {
        for folder in folders_of(node)
            .map(str::to_owned)
            .into_iter()
            .chain([log_folder_of(node)])
        {
            let file = format!("{folder}/planted-on-{}.log", node.name);
            planted.push(Undo::after(
                node,
                &format!("echo {form} >{file}"),
                &format!("rm {file}"),
            ));
            expected.push(file);
        }
    }
    until(
        || places_containing(case, &decoy),
        |found| expected.iter().all(|place| found.contains(place)),
    );
}
