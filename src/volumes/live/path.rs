//! Validates and normalises the path of a file within a volume.

use std::{fmt, path::Path};

/// The kernel's limit is 4,096 bytes, which must also cover the path to the volume and the
/// generation's folder.
const MAX_PATH: usize = 4000;
const MAX_DEPTH: usize = 64;
const MAX_NAME: usize = 255;

/// A relative, normalised path. It never starts with `..`, because the writer reserves such names.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct FilePath(String);

#[derive(Debug, thiserror::Error)]
#[error("the path {path:?} {fault}: choose another")]
pub struct InvalidPath {
    path: String,
    fault: &'static str,
}

impl FilePath {
    pub fn new(text: &str) -> Result<Self, InvalidPath> {
        let names: Vec<&str> = text
            .split('/')
            .filter(|name| !matches!(*name, "" | "."))
            .collect();
        let fault = match names.first() {
            _ if text.starts_with('/') => "is absolute",
            _ if text.contains('\0') => "holds a NUL",
            _ if text.len() > MAX_PATH => "is longer than 4000 bytes",
            _ if names.len() > MAX_DEPTH => "has more than 64 parts",
            _ if names.contains(&"..") => "holds '..'",
            _ if names.iter().any(|name| name.len() > MAX_NAME) => {
                "has a part longer than 255 bytes"
            }
            None => "names no file",
            Some(first) if first.starts_with("..") => {
                "begins with '..', which is reserved for ..data"
            }
            Some(_) => return Ok(Self(names.join("/"))),
        };
        Err(InvalidPath {
            path: crate::support::abbreviate(text, 300),
            fault,
        })
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// The first component, which is visible at the top of the volume.
    pub fn top(&self) -> &str {
        self.0.split('/').next().unwrap_or_default()
    }

    /// The folders that lead to the file, outermost first.
    pub fn folders(&self) -> impl DoubleEndedIterator<Item = &str> {
        self.0.match_indices('/').map(|(at, _)| &self.0[..at])
    }
}

impl std::borrow::Borrow<str> for FilePath {
    fn borrow(&self) -> &str {
        &self.0
    }
}

impl AsRef<Path> for FilePath {
    fn as_ref(&self) -> &Path {
        self.0.as_ref()
    }
}

impl fmt::Display for FilePath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", crate::support::abbreviate(&self.0, 300))
    }
}

#[cfg(test)]
mod tests {
    use std::path::Component;

    use proptest::prelude::*;

    use super::*;

    #[test]
    fn paths_are_checked_after_they_are_normalised() {
        assert_eq!(FilePath::new("./a//b/./..c/").unwrap().as_str(), "a/b/..c");
        let [long, deep] =
            [(&*"x".repeat(200), 20), ("x", 65)].map(|(name, count)| vec![name; count].join("/"));
        assert!(FilePath::new(&long[..4000]).is_ok() && FilePath::new(&deep[2..]).is_ok());
        for text in [
            &long,
            &deep,
            "",
            ".",
            "./",
            "./..data",
            ".//..data/x",
            "a/../b",
            "/a",
            "a\0",
            &"x".repeat(256),
        ] {
            assert!(FilePath::new(text).is_err(), "{text}");
        }
    }

    proptest! {
        #![proptest_config(crate::support::seeded(3000))]
        #[test]
        fn an_accepted_path_stays_inside_and_is_already_normal(text in "[a./]{0,9}") {
            if let Ok(path) = FilePath::new(&text) {
                prop_assert!(Path::new(path.as_str()).components().all(|part| matches!(part, Component::Normal(_))));
                prop_assert!(!path.top().is_empty() && !path.top().starts_with(".."));
                prop_assert_eq!(FilePath::new(path.as_str()).unwrap(), path);
            }
        }
    }
}
