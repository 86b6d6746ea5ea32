//! A payload is the set of files that a volume should hold. This module measures and checks it.

use std::collections::BTreeMap;

use bytes::Bytes;

use super::path::FilePath;

const KERNEL_BYTES_PER_FILE: u64 = 2048;

pub type Payload = BTreeMap<FilePath, File>;

#[derive(Clone, Default)]
pub struct File {
    pub content: Bytes,
    pub mode: u32,
    pub owner: u32,
    /// The index of the source that produced the file.
    pub source: usize,
    /// True if the file was read back from the volume. Such a file is output, never a template.
    pub is_adopted: bool,
}

/// Two files are equal when a reader could not tell them apart.
impl PartialEq for File {
    fn eq(&self, other: &Self) -> bool {
        // Unchanged content is usually the same buffer, so comparing pointers avoids comparing
        // bytes.
        let same_content =
            std::ptr::eq::<[u8]>(&*self.content, &*other.content) || self.content == other.content;
        same_content && (self.mode, self.owner) == (other.mode, other.owner)
    }
}

impl std::fmt::Debug for File {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            f,
            "{} bytes, mode {:o}, owner {}",
            self.content.len(),
            self.mode,
            self.owner
        )
    }
}

#[derive(Debug, thiserror::Error)]
pub enum PayloadError {
    #[error(
        "the paths {folder:?} and {file} clash, since one name cannot be a file and a folder: rename one with items"
    )]
    Clash { folder: String, file: FilePath },
    #[error(
        "the volume's files take {size} bytes, past the size cap of {cap}: split the volume, or raise the \
             agent's --live-volume-size"
    )]
    TooLarge { size: u64, cap: u64 },
}

/// Returns each folder once, with parents before their children.
pub fn folders(payload: &Payload) -> impl Iterator<Item = &str> {
    // The files of a folder are next to each other in the payload's order.
    let before = [""].into_iter().chain(payload.keys().map(FilePath::as_str));
    payload.keys().zip(before).flat_map(|(path, before)| {
        path.folders().filter(move |folder| {
            !before
                .strip_prefix(folder)
                .is_some_and(|rest| rest.starts_with('/'))
        })
    })
}

/// The memory that the payload takes on a tmpfs. An empty file or a folder counts as a page.
pub fn size(payload: &Payload) -> u64 {
    let page = rustix::param::page_size();
    let pages: usize = payload
        .values()
        .map(|file| file.content.len().div_ceil(page).max(1))
        .sum();
    ((pages + folders(payload).count()) * page) as u64
}

/// Returns [`size`] plus the kernel's memory for inodes and links.
pub fn memory(payload: &Payload) -> u64 {
    size(payload) + payload.len() as u64 * KERNEL_BYTES_PER_FILE
}

pub fn check(payload: &Payload, cap: u64) -> Result<(), PayloadError> {
    for file in payload.keys() {
        if let Some(folder) = file.folders().find(|folder| payload.contains_key(*folder)) {
            return Err(PayloadError::Clash {
                folder: folder.to_owned(),
                file: file.clone(),
            });
        }
    }
    match size(payload) {
        size if size > cap => Err(PayloadError::TooLarge { size, cap }),
        _ => Ok(()),
    }
}

#[cfg(test)]
pub fn of(files: &[(&str, &str)]) -> Payload {
    let file = |content: &str| File {
        content: content.to_owned().into(),
        mode: 0o644,
        ..File::default()
    };
    files
        .iter()
        .map(|(path, content)| (FilePath::new(path).unwrap(), file(content)))
        .collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn small_files_and_folders_count_against_the_cap() {
        let page = rustix::param::page_size() as u64;
        let payload = of(&[("a/b", ""), ("a/c", "x")]);
        assert!(check(&payload, 3 * page).is_ok());
        assert!(matches!(
            check(&payload, 3 * page - 1),
            Err(PayloadError::TooLarge { .. })
        ));
    }

    proptest! {
        #![proptest_config(crate::support::seeded(1000))]
        #[test]
        fn a_clash_is_found_exactly_when_one_path_is_inside_another(paths in prop::collection::vec("a[-a]?(/a[-a]?){0,2}", 0..5)) {
            let payload = of(&paths.iter().map(|path| (path.as_str(), "")).collect::<Vec<_>>());
            let clashes = paths.iter().any(|a| paths.iter().any(|b| b.starts_with(&format!("{a}/"))));
            prop_assert_eq!(check(&payload, u64::MAX).is_err(), clashes);
            let mut once: Vec<&str> = folders(&payload).collect();
            once.sort_unstable();
            let all: std::collections::BTreeSet<&str> = payload.keys().flat_map(FilePath::folders).collect();
            prop_assert_eq!(once, Vec::from_iter(all));
        }
    }
}
