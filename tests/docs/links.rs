//! Checks that links lead somewhere, and that each page can be found.

use std::path::{Path, PathBuf};

use super::{files, manual, markdown, read};

/// Returns the targets of a page's links within the repository, each as a file and an anchor.
fn links(page: &Path) -> Vec<(PathBuf, String)> {
    let text = read(page);
    let prose = markdown::split(&text).1.join("\n");
    let targets = prose.split("](").skip(1);
    let resolve = |target: &str| {
        let (file, anchor) = target.split_once('#').unwrap_or((target, ""));
        let file = match file {
            "" => page.to_owned(),
            _ => page.parent().unwrap().join(file),
        };
        let found = file.canonicalize();
        let found = found.unwrap_or_else(|_| panic!("{page:?} links to the missing {file:?}"));
        (found, anchor.to_owned())
    };
    targets
        .map(|rest| rest.split(')').next().unwrap())
        .filter(|target| !target.contains("://"))
        .map(resolve)
        .collect()
}

/// Returns the anchors that GitHub gives to a page's headings.
fn anchors(page: &Path) -> Vec<String> {
    let text = read(page);
    let headings = markdown::split(&text).1.into_iter();
    let anchor = |heading: &str| {
        let title = heading.trim_start_matches('#').trim().to_lowercase();
        let is_kept = |letter: &char| letter.is_alphanumeric() || "-_".contains(*letter);
        title.replace(' ', "-").chars().filter(is_kept).collect()
    };
    headings
        .filter(|line| line.starts_with('#'))
        .map(anchor)
        .collect()
}

#[test]
fn each_link_leads_to_a_file_and_a_heading() {
    let others = [
        "ARCHITECTURE.md",
        "CHANGELOG.md",
        "CONTRIBUTING.md",
        "lab/README.md",
    ]
    .map(PathBuf::from);
    let mut broken = vec![];
    for page in manual().into_iter().chain(others) {
        for (file, anchor) in links(&page) {
            if !anchor.is_empty() && !anchors(&file).contains(&anchor) {
                broken.push(format!("{page:?}: {file:?} has no #{anchor}"));
            }
        }
    }
    assert!(broken.is_empty(), "{}", broken.join("\n"));
}

#[test]
fn the_readme_links_to_each_page() {
    let linked = links("README.md".as_ref());
    for page in manual().iter().filter(|page| page.starts_with("docs")) {
        let page = page.canonicalize().unwrap();
        assert!(linked.iter().any(|(file, _)| *file == page), "{page:?}");
    }
}

#[test]
fn the_pages_that_the_code_names_exist() {
    let folders = [
        "src",
        "crates",
        "benches",
        "manifests",
        "scripts",
        "tests/cluster",
    ];
    for file in folders.into_iter().flat_map(files) {
        let text = read(&file);
        let words = text.split(|letter: char| letter.is_whitespace() || "`\"".contains(letter));
        for word in words.map(|word| word.trim_end_matches(['.', ','])) {
            let is_page = word.starts_with("docs/") && word.ends_with(".md");
            assert!(
                !is_page || Path::new(word).exists(),
                "{file:?} names {word}"
            );
        }
    }
}
