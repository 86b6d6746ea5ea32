//! Implements `flexor tool`, which every command of a driver finds on its `PATH`. It has the steps that guard data,
//! and that are hard to get right in a shell.

mod disks;
mod folders;
mod sizes;
mod switch;

use std::{
    io::{self, Write},
    path::{Path, PathBuf},
};

use clap::Subcommand;
use flexor_api::Amount;

use crate::{
    host::{During, HostError, exec::secret_files, files},
    protocol::options::option_variable,
    support::{
        decode_text,
        ini::{self, IniError},
    },
};

#[derive(Subcommand)]
pub enum Tool {
    /// Fail if the volume has an option other than these
    AllowOptions { names: Vec<String> },
    /// Print a size, such as 10Gi or 100MB, in bytes
    Bytes {
        #[arg(allow_hyphen_values = true)]
        size: String,
    },
    /// Print the first of these keys that the volume's Secret has, as plain UTF-8 text, or nothing
    Secret {
        #[arg(required = true)]
        keys: Vec<String>,
        #[arg(long, env = "FLEXOR_SECRETS", hide = true)]
        folder: PathBuf,
    },
    /// Print one section of an INI file, as "key = value" lines
    Ini {
        file: PathBuf,
        #[arg(allow_hyphen_values = true)]
        section: String,
    },
    /// Make a folder that any user may write to, and its parents
    MakeFolder(folders::Place),
    /// Bind-mount a folder on TARGET
    BindFolder {
        #[command(flatten)]
        place: folders::Place,
        target: PathBuf,
    },
    /// Remove a folder, whoever owns its files, unless something is mounted on, in or from it
    RemoveFolder {
        #[command(flatten)]
        place: folders::Place,
        /// What to do with a folder that is not empty
        #[arg(long, value_enum, default_value_t)]
        content: folders::Content,
    },
    /// Print the mount point of a folder's disk. Fail if /etc/fstab lists a disk for it that is not mounted
    RequireDisk {
        folder: PathBuf,
        /// A file that lists more mount points, one on each line
        #[arg(long)]
        known: Option<PathBuf>,
        #[command(flatten)]
        node: disks::Node,
    },
    /// Fail unless a disk is mounted on a point that require-disk has printed
    RequireMount {
        point: String,
        #[command(flatten)]
        node: disks::Node,
    },
    /// Print the output of a capacity command, for volumes in a folder
    Capacity {
        folder: PathBuf,
        #[arg(value_enum)]
        kind: sizes::Kind,
        /// The size of the smallest volume, in bytes
        #[arg(long, default_value_t)]
        smallest: u64,
        #[command(flatten)]
        kubelet: sizes::Kubelet,
    },
    /// Make or grow an image file, and reserve its space. Fail if its disk has no room
    SizeImage {
        /// The folder whose subfolders have the images
        top: PathBuf,
        file: PathBuf,
        bytes: u64,
        /// Reserve nothing for a new image
        #[arg(long)]
        sparse: bool,
        #[command(flatten)]
        kubelet: sizes::Kubelet,
    },
    /// Raise a folder's limit, if it has one. Fail if its disk has no room
    SizeFolder {
        folder: PathBuf,
        bytes: u64,
        /// Give an empty folder a limit, if its disk has project quotas
        #[arg(long)]
        new: bool,
        #[command(flatten)]
        kubelet: sizes::Kubelet,
    },
    /// Move TREE into VOLUME, and turn the link ..data to it in one step. TREE's name must begin with ..
    SwitchData {
        volume: PathBuf,
        tree: PathBuf,
        /// Keep a link in VOLUME for each name at the top of the tree
        #[arg(long)]
        link_names: bool,
    },
}

#[derive(Debug, thiserror::Error)]
pub enum ToolError {
    #[error("unknown option '{0}': the options are {1}")]
    UnknownOption(String, String),
    #[error("{0:?} is not a size: write one such as 10Gi")]
    Size(String),
    #[error("{0} is not text: save it as UTF-8")]
    NotText(String),
    #[error("{0} {1}")]
    Ini(String, IniError),
    #[error(transparent)]
    Folder(#[from] folders::FolderError),
    #[error(transparent)]
    Disk(#[from] disks::DiskError),
    #[error(transparent)]
    Sizes(#[from] sizes::SizeError),
    #[error(transparent)]
    Switch(#[from] switch::SwitchError),
    #[error(transparent)]
    Host(#[from] HostError),
}

impl Tool {
    pub fn run(self) -> Result<(), ToolError> {
        let line = match self {
            Self::AllowOptions { names } => return allow_options(&names),
            Self::Bytes { size } => (Amount::parse_size(&size))
                .ok_or(ToolError::Size(size))?
                .to_string(),
            Self::Secret { keys, folder } => secret(&folder, &keys)?,
            Self::Ini { file, section } => ini_section(&file, &section)?,
            Self::RequireDisk {
                folder,
                known,
                node,
            } => node.require_disk(&folder, known)?,
            Self::RequireMount { point, node } => return Ok(node.require_mount(&point)?),
            Self::MakeFolder(place) => return Ok(place.make()?),
            Self::BindFolder { place, target } => return Ok(place.bind(&target)?),
            Self::RemoveFolder { place, content } => return Ok(place.remove(content)?),
            Self::Capacity {
                folder,
                kind,
                smallest,
                kubelet,
            } => kubelet.capacity(&folder, kind, smallest)?,
            Self::SizeImage {
                top,
                file,
                bytes,
                sparse,
                kubelet,
            } => return Ok(kubelet.size_image(&top, &file, bytes, sparse)?),
            Self::SizeFolder {
                folder,
                bytes,
                new,
                kubelet,
            } => return Ok(kubelet.size_folder(&folder, bytes, new)?),
            Self::SwitchData {
                volume,
                tree,
                link_names,
            } => return Ok(switch::switch_data(&volume, &tree, link_names)?),
        };
        match line.is_empty() {
            true => Ok(()),
            false => Ok(writeln!(io::stdout(), "{line}").during("write to", "stdout")?),
        }
    }
}

fn allow_options(names: &[String]) -> Result<(), ToolError> {
    let allowed = Vec::from_iter(names.iter().map(|name| option_variable(name)));
    let variables = std::env::vars_os().filter_map(|(name, _)| name.into_string().ok());
    let mut others = variables.filter(|name| !allowed.contains(name));
    match others.find_map(|name| Some(name.strip_prefix("OPT_")?.to_owned())) {
        Some(name) => Err(ToolError::UnknownOption(name, names.join(", "))),
        None => Ok(()),
    }
}

fn text_of(name: &str, bytes: &[u8]) -> Result<String, ToolError> {
    // UTF-16 with no byte-order mark reads as text with a NUL after each letter.
    let text = Some(decode_text(bytes)).filter(|text| !text.contains(['\0', '\u{fffd}']));
    let text = text.ok_or_else(|| ToolError::NotText(name.to_owned()))?;
    Ok(text.trim_end_matches(['\r', '\n']).replace("\r\n", "\n"))
}

/// Other CSI drivers ignore the case of a key too.
fn secret(folder: &Path, keys: &[String]) -> Result<String, ToolError> {
    let secrets = secret_files::read(folder).unwrap_or_default();
    let find = |key: &String| {
        let in_any_case = || secrets.iter().find(|own| own.0.eq_ignore_ascii_case(key));
        secrets.get_key_value(key).or_else(in_any_case)
    };
    match keys.iter().find_map(find) {
        Some((key, value)) => text_of(&format!("the Secret's {key}"), value),
        None => Ok(String::new()),
    }
}

fn ini_section(file: &Path, section: &str) -> Result<String, ToolError> {
    let name = files::name_of(file);
    let text = text_of(&name, &std::fs::read(file).during("read", file)?)?;
    let pairs = ini::section(&text, section).map_err(|error| ToolError::Ini(name, error))?;
    let lines = pairs.iter().map(|(key, value)| format!("{key} = {value}"));
    Ok(Vec::from_iter(lines).join("\n"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_reads_the_same_however_it_was_saved() {
        let folder = tempfile::tempdir().unwrap();
        let read = |key: &str, value: Vec<u8>| {
            secret_files::write(folder.path(), &[(key.to_owned(), value)].into()).unwrap();
            secret(folder.path(), &["absent".into(), "password".into()])
        };
        let windows = "\u{feff}pä ss \r\nword\r\n";
        let utf16 = |text: &str| Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes));
        for (key, value) in [
            ("password", "pä ss \nword".into()),
            ("password", "pä ss \nword\r".into()),
            ("Password", windows.into()),
            ("PASSWORD", utf16(windows)),
        ] {
            assert_eq!(read(key, value).unwrap(), "pä ss \nword");
        }
        assert_eq!(read("other", "x".into()).unwrap(), "");
        for value in [utf16("no mark"), b"p\xe4ss".into()] {
            let error = read("password", value).unwrap_err().to_string();
            assert_eq!(error, "the Secret's password is not text: save it as UTF-8");
        }
    }
}
