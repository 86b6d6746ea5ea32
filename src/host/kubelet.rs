//! Finds the kubelet's paths. It reads the running kubelet's flags and config first, and then tries
//! the places that Kubernetes distributions use.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};

use super::{
    container, files,
    process::{self, namespaces},
};

const DEFAULT_ROOT: &str = "/var/lib/kubelet";
const DEFAULT_PLUGIN_DIR: &str = "/usr/libexec/kubernetes/kubelet-plugins/volume/exec";
/// The higher of the kubelet's own two, which is that for images.
const DEFAULT_EVICTION: &str = "15%";
const KNOWN_ROOTS: [&str; 3] = [
    "/var/lib/k0s/kubelet",
    "/var/snap/microk8s/common/var/lib/kubelet",
    DEFAULT_ROOT,
];
const KNOWN_PLUGIN_DIRS: [&str; 7] = [
    "/home/kubernetes/flexvolume",                  // GKE
    "/etc/kubernetes/volumeplugins",                // AKS
    "/etc/kubernetes/kubelet-plugins/volume/exec",  // OpenShift
    "/var/lib/kubelet/volumeplugins",               // RKE, RKE2, Kubespray
    "/var/lib/kubelet/plugins/volume/exec",         // Bottlerocket
    "/usr/libexec/k0s/kubelet-plugins/volume/exec", // k0s
    DEFAULT_PLUGIN_DIR,
];
const KNOWN_KUBECONFIGS: [&str; 8] = [
    "/etc/kubernetes/kubelet.conf",                          // kubeadm
    "/var/lib/kubelet/kubeconfig",                           // EKS, GKE, AKS, OpenShift
    "/etc/kubernetes/kubelet/kubeconfig",                    // Bottlerocket
    "/etc/kubernetes/kubeconfig-kubelet",                    // Talos
    "/var/lib/rancher/k3s/agent/kubelet.kubeconfig",         // k3s
    "/var/lib/rancher/rke2/agent/kubelet.kubeconfig",        // RKE2
    "/var/lib/k0s/kubelet.conf",                             // k0s
    "/var/snap/microk8s/current/credentials/kubelet.config", // MicroK8s
];
/// k3s runs its kubelet inside its own process, and hides that process's arguments.
const K3S_KUBECONFIG: &str = "var/lib/rancher/k3s/agent/kubelet.kubeconfig";
const K3S_DROP_INS: &str = "/var/lib/rancher/k3s/agent/etc/kubelet.conf.d";
const K3S_CONFIG: &str = "etc/rancher/k3s/config.yaml";
/// The variables in which systemd describes a service to itself. They are not passed on, because a
/// driver must not act as the kubelet's unit.
const UNIT_VARIABLES: [&str; 7] = [
    "NOTIFY_SOCKET",
    "INVOCATION_ID",
    "JOURNAL_STREAM",
    "LISTEN_",
    "WATCHDOG_",
    "SYSTEMD_EXEC_PID",
    "MEMORY_PRESSURE_",
];

/// The kubelet's paths according to one source, such as its flags.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Hints {
    pub root: Option<PathBuf>,
    pub plugin_dir: Option<PathBuf>,
    pub kubeconfig: Option<PathBuf>,
    /// The free space below which it evicts pods, by each of its rules for a disk.
    pub eviction: Option<Vec<String>>,
}

#[derive(Clone, Debug)]
pub struct Kubelet {
    pub root: PathBuf,
    pub plugin_dir: PathBuf,
    /// True if neither a flag nor a running kubelet has named the plugin folder.
    pub is_plugin_dir_guessed: bool,
    pub kubeconfig: Option<PathBuf>,
    pub eviction: Vec<String>,
    /// The environment that drivers and exec plugins get when the kubelet runs them.
    pub environment: BTreeMap<String, String>,
    pub process: Option<KubeletProcess>,
}

#[derive(Clone, Debug)]
pub struct KubeletProcess {
    pid: i32,
    command_line: String,
}

impl KubeletProcess {
    /// Whether this kubelet is still running. A process that is exiting has an empty command line.
    pub fn is_still_running(&self) -> bool {
        !self.command_line.is_empty() && process::read(self.pid, "cmdline") == self.command_line
    }
}

impl Kubelet {
    /// Whether the paths or the rules for eviction have changed, or the environment has become known. Other changes to the
    /// environment do not count, because some variables may differ at every start.
    pub fn is_outdated_by(&self, now: &Self) -> bool {
        (
            &self.root,
            &self.plugin_dir,
            &self.kubeconfig,
            &self.eviction,
        ) != (&now.root, &now.plugin_dir, &now.kubeconfig, &now.eviction)
            || (self.environment.is_empty() && !now.environment.is_empty())
    }
}

/// Finds the kubelet's paths. `cache_file` is a file that caches the paths that were last seen, for an
/// agent that starts while the kubelet is restarting.
pub fn discover(overrides: Hints, cache_file: &Path) -> Kubelet {
    let cached = || serde_json::from_slice::<Hints>(&fs::read(cache_file).ok()?).ok();
    let running = running_kubelet().map(|pid| KubeletProcess {
        pid,
        command_line: process::read(pid, "cmdline"),
    });
    // Check afterwards that the kubelet still runs. One that exits during the inspection would seem
    // to have no flags and no config.
    let (seen, running) = running
        .map(|process| (inspect(&process), process))
        .filter(|(_, process)| process.is_still_running())
        .unzip();
    if seen.is_some() && seen != cached() {
        let kept = files::replace(
            cache_file,
            &serde_json::to_vec(&seen).unwrap_or_default(),
            0o600,
        );
        kept.unwrap_or_else(
            |error| tracing::warn!(%error, "the kubelet's paths will not be remembered"),
        );
    }
    let seen = seen.or_else(cached);
    let is_plugin_dir_guessed = overrides.plugin_dir.is_none() && seen.is_none();
    let seen = seen
        .or_else(|| from_k3s(Path::new("/")))
        .unwrap_or_default();
    let known = |paths: &[&str], sign: &str| {
        paths.iter().map(PathBuf::from).find(|path| {
            if sign.is_empty() {
                path.exists()
            } else {
                path.join(sign).exists()
            }
        })
    };
    Kubelet {
        root: overrides
            .root
            .or(seen.root)
            .or_else(|| known(&KNOWN_ROOTS, "pods"))
            .unwrap_or(DEFAULT_ROOT.into()),
        plugin_dir: (overrides.plugin_dir.or(seen.plugin_dir))
            .or_else(|| known(&KNOWN_PLUGIN_DIRS, ""))
            .unwrap_or(DEFAULT_PLUGIN_DIR.into()),
        is_plugin_dir_guessed,
        kubeconfig: overrides
            .kubeconfig
            .or(seen.kubeconfig)
            .or_else(|| known(&KNOWN_KUBECONFIGS, "")),
        eviction: seen
            .eviction
            .unwrap_or_else(|| vec![DEFAULT_EVICTION.to_owned()]),
        environment: running
            .as_ref()
            .map(|process| environment_of(process.pid))
            .unwrap_or_default(),
        process: running,
    }
}

/// Any pod or user can run a process named "kubelet", and a kubeconfig can name a program to run.
/// So only root's processes count, in the host's namespaces and outside every pod.
fn running_kubelet() -> Option<i32> {
    let genuine = |pid: i32| {
        process::status_field(pid, "Uid")
            .is_some_and(|ids| ids.split_whitespace().all(|id| id == "0"))
            && ["pid", "user"]
                .iter()
                .all(|kind| namespaces::shares_namespace(pid, kind).unwrap_or(false))
            && !container::is_in_a_pod(pid)
    };
    let kubelets = process::all().filter(|process| process.name == "kubelet" && !process.is_zombie);
    kubelets
        .filter(|kubelet| genuine(kubelet.pid))
        .min_by_key(|kubelet| kubelet.started)
        .map(|kubelet| kubelet.pid)
}

fn inspect(KubeletProcess { pid, command_line }: &KubeletProcess) -> Hints {
    let folder = fs::read_link(format!("/proc/{pid}/cwd")).unwrap_or_default();
    // Read through the process's root, because a kubelet in a container may have a config that the
    // host cannot see.
    from_command_line(
        &command_line.split('\0').collect::<Vec<_>>(),
        &folder,
        Path::new(&format!("/proc/{pid}/root")),
    )
}

pub fn from_command_line(arguments: &[&str], working_folder: &Path, root: &Path) -> Hints {
    let tidy = |path: &str| working_folder.join(path).components().collect::<PathBuf>();
    let path = |name| {
        flag(arguments, name)
            .filter(|value| !value.is_empty())
            .map(tidy)
    };
    let inside = |path: PathBuf| root.join(path.strip_prefix("/").unwrap_or(&path));
    let drop_ins = path("config-dir")
        .map(|folder| files_under(&inside(folder), "conf"))
        .unwrap_or_default();
    let from_drop_in = || {
        drop_ins
            .iter()
            .rev()
            .find_map(|file| configured_plugin_dir(file))
    };
    // The kubelet resolves a relative path against the main config's folder, but leaves a drop-in's
    // as it is.
    let from_config = || {
        let file = path("config")?;
        let folder =
            configured_plugin_dir(&inside(file.clone())).filter(|folder| !folder.is_empty())?;
        Some(file.parent()?.join(folder).to_string_lossy().into_owned())
    };
    let configured = || {
        from_drop_in()
            .or_else(from_config)
            .filter(|folder| !folder.is_empty())
            .map(|folder| tidy(&folder))
    };
    Hints {
        root: path("root-dir").or(Some(DEFAULT_ROOT.into())),
        plugin_dir: path("volume-plugin-dir")
            .or_else(configured)
            .or(Some(DEFAULT_PLUGIN_DIR.into())),
        kubeconfig: path("kubeconfig"),
        eviction: Some(eviction(
            arguments,
            path("config").map(inside).iter().chain(&drop_ins),
        )),
    }
}

/// A rule that a later source overrides still counts, which only leaves more room.
fn eviction<'a>(arguments: &[&str], configs: impl Iterator<Item = &'a PathBuf>) -> Vec<String> {
    let configs = Vec::from_iter(configs.filter_map(|file| read_yaml(file)));
    let rules = |name, key| {
        let flagged = flag(arguments, name)
            .into_iter()
            .flat_map(|all| all.split(','));
        let maps = configs
            .iter()
            .filter_map(|config| config.get(key)?.as_object());
        let configured = maps
            .flatten()
            .filter_map(|(signal, limit)| Some((&**signal, limit.as_str()?)));
        Vec::from_iter(
            flagged
                .filter_map(|rule| rule.split_once('<'))
                .chain(configured),
        )
    };
    let hard = rules("eviction-hard", "evictionHard");
    let keeps_defaults = hard.is_empty()
        || configs
            .iter()
            .any(|own| own["mergeDefaultEvictionSettings"] == true);
    let all = hard
        .into_iter()
        .chain(rules("eviction-soft", "evictionSoft"));
    // With 100%, the kubelet turns a rule off.
    let limits =
        all.filter(|(signal, limit)| signal.trim().ends_with("fs.available") && *limit != "100%");
    let limits = limits
        .map(|(_, limit)| limit.trim())
        .chain(keeps_defaults.then_some(DEFAULT_EVICTION));
    limits.chain(["0%"]).map(str::to_owned).collect()
}

/// The paths of a k3s node, from its config files. `None` on any other node.
pub fn from_k3s(root: &Path) -> Option<Hints> {
    root.join(K3S_KUBECONFIG).exists().then_some(())?;
    let main = root.join(K3S_CONFIG);
    let mut given: Vec<String> = vec![];
    for config in [main.clone()]
        .into_iter()
        .chain(files_under(&main.with_extension("yaml.d"), "yaml"))
    {
        let config = read_yaml(&config).unwrap_or_default();
        // A later file replaces the list, unless its key ends in a plus.
        for (key, replaces) in [("kubelet-arg", true), ("kubelet-arg+", false)] {
            let Some(value) = config.get(key) else {
                continue;
            };
            let values = value
                .as_array()
                .map_or(std::slice::from_ref(value), Vec::as_slice);
            given.retain(|_| !replaces);
            given.extend(
                values
                    .iter()
                    .filter_map(|own| Some(format!("--{}", own.as_str()?.trim_start_matches('-')))),
            );
        }
    }
    // k3s copies the files of these two flags into its own folder of drop-ins.
    given.retain(|argument| !argument.starts_with("--config"));
    given.insert(0, format!("--kubeconfig=/{K3S_KUBECONFIG}"));
    given.push(format!("--config-dir={K3S_DROP_INS}"));
    Some(from_command_line(
        &given.iter().map(String::as_str).collect::<Vec<_>>(),
        Path::new("/"),
        root,
    ))
}

/// Lists the files in the order that the kubelet reads them: sorted by name, with each subfolder's
/// files at the position of that subfolder.
fn files_under(folder: &Path, extension: &str) -> Vec<PathBuf> {
    let mut entries = files::list(folder).unwrap_or_default();
    entries.sort();
    let files = |entry: PathBuf| match entry.symlink_metadata() {
        Ok(found) if found.is_dir() => files_under(&entry, extension),
        _ => Vec::from_iter(
            entry
                .extension()
                .is_some_and(|own| own == extension)
                .then_some(entry),
        ),
    };
    entries.into_iter().flat_map(files).collect()
}

/// The last value of a flag, spelled in any way that the kubelet accepts.
fn flag<'a>(arguments: &[&'a str], name: &str) -> Option<&'a str> {
    arguments
        .iter()
        .enumerate()
        .rev()
        .find_map(|(index, argument)| {
            let argument = argument.strip_prefix("--")?;
            let (key, value) = argument
                .split_once('=')
                .map_or((argument, None), |(key, value)| (key, Some(value)));
            (key.replace('_', "-") == name).then(|| value.or(arguments.get(index + 1).copied()))?
        })
}

fn read_yaml(file: &Path) -> Option<serde_json::Value> {
    let options =
        serde_saphyr::options! { duplicate_keys: serde_saphyr::DuplicateKeyPolicy::LastWins };
    let config = serde_saphyr::from_str_with_options(&fs::read_to_string(file).ok()?, options);
    config
        .inspect_err(|_| tracing::warn!(?file, "cannot parse the kubelet's config"))
        .ok()
}

/// Returns the file's `volumePluginDir`. The string is empty if the file resets it to the default.
fn configured_plugin_dir(file: &Path) -> Option<String> {
    Some(
        read_yaml(file)?
            .get("volumePluginDir")?
            .as_str()
            .unwrap_or_default()
            .to_owned(),
    )
}

pub fn environment_of(pid: i32) -> BTreeMap<String, String> {
    (process::read(pid, "environ").split('\0'))
        .filter(|entry| {
            !UNIT_VARIABLES
                .iter()
                .any(|prefix| entry.starts_with(prefix))
        })
        .filter_map(|entry| {
            entry
                .split_once('=')
                .map(|(name, value)| (name.to_owned(), value.to_owned()))
        })
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_rule_for_evictions_counts_and_the_default_only_without_a_hard_one() {
        let root = tempfile::tempdir().unwrap();
        for (flags, config, expected) in [
            ("", "{}", "15% 0%"),
            (
                "--eviction-hard=memory.available<1Gi,nodefs.available<2Gi",
                "{}",
                "2Gi 0%",
            ),
            ("", "evictionHard: {memory.available: 1Gi}", "0%"),
            (
                "",
                "evictionSoft: {imagefs.available: 20%, nodefs.inodesFree: 50%}",
                "20% 15% 0%",
            ),
            (
                "",
                "{evictionHard: {nodefs.available: 100%}, mergeDefaultEvictionSettings: true}",
                "15% 0%",
            ),
        ] {
            fs::write(root.path().join("config"), config).unwrap();
            let hints =
                from_command_line(&["--config=/config", flags], Path::new("/"), root.path());
            assert_eq!(
                hints.eviction.unwrap().join(" "),
                expected,
                "{flags} {config}"
            );
        }
    }

    fn hints(arguments: &str, files: &[(&str, &str)]) -> [String; 3] {
        let root = tempfile::tempdir().unwrap();
        for (path, content) in files {
            files::replace(&root.path().join(path), content.as_bytes(), 0o644).unwrap();
        }
        let hints = from_command_line(
            &arguments.split(' ').collect::<Vec<_>>(),
            Path::new("/srv"),
            root.path(),
        );
        [hints.root, hints.plugin_dir, hints.kubeconfig]
            .map(|path| path.unwrap_or_default().display().to_string())
    }

    #[test]
    fn a_kubelet_without_flags_uses_its_defaults() {
        assert_eq!(
            hints("kubelet", &[]),
            [DEFAULT_ROOT, DEFAULT_PLUGIN_DIR, ""]
        );
    }

    #[test]
    fn flags_are_read_in_every_spelling() {
        let arguments = "kubelet --root-dir=/old --root_dir /data/ --bootstrap-kubeconfig=/b --kubeconfig=k.conf \
                         --volume-plugin-dir /flex --config=/c";
        assert_eq!(
            hints(arguments, &[("c", "volumePluginDir: /loses")]),
            ["/data", "/flex", "/srv/k.conf"]
        );
    }

    #[test]
    fn the_last_drop_in_that_sets_the_plugin_folder_wins() {
        let files = [
            ("c", "maxPods: 1\nmaxPods: 2\nvolumePluginDir: /base"),
            ("d/10.conf", r#"{"volumePluginDir": "/ten"}"#),
            ("d/20.conf", "maxPods: 3"),
            ("d/30.conf.bak", "volumePluginDir: /backup"),
        ];
        assert_eq!(hints("kubelet --config=/c", &files)[1], "/base");
        assert_eq!(
            hints("kubelet --config=/c --config-dir=/d", &files)[1],
            "/ten"
        );
    }

    #[test]
    fn drop_ins_in_subfolders_count_and_a_relative_folder_is_resolved_as_the_kubelet_does() {
        let plugin_dir = |drop_ins: &[(&str, &str)]| {
            let files = [&[("etc/c", "volumePluginDir: flex/./exec")], drop_ins].concat();
            hints("kubelet --config=/etc/c --config-dir=/d", &files)[1].clone()
        };
        assert_eq!(plugin_dir(&[]), "/etc/flex/exec");
        assert_eq!(
            plugin_dir(&[("d/10.conf", "volumePluginDir: own")]),
            "/srv/own"
        );
        let nested = ("d/20/inner/a.conf", "volumePluginDir: /nested");
        assert_eq!(
            plugin_dir(&[("d/10.conf", "volumePluginDir: /ten"), nested]),
            "/nested"
        );
        assert_eq!(
            plugin_dir(&[nested, ("d/20.conf", "volumePluginDir: null")]),
            DEFAULT_PLUGIN_DIR
        );
    }

    #[test]
    fn k3s_is_read_from_its_own_files_and_never_from_another_distributions_folder() {
        let root = tempfile::tempdir().unwrap();
        let with = |path: &str, content: &str| {
            files::replace(
                &root.path().join(path.trim_start_matches('/')),
                content.as_bytes(),
                0o644,
            )
            .unwrap();
            from_k3s(root.path()).and_then(|hints| {
                Some(format!(
                    "{} {}",
                    hints.root?.display(),
                    hints.plugin_dir?.display()
                ))
            })
        };
        assert_eq!(with("var/lib/kubelet/volumeplugins/left-by-rke2", ""), None);
        assert_eq!(
            with(K3S_KUBECONFIG, ""),
            Some(format!("{DEFAULT_ROOT} {DEFAULT_PLUGIN_DIR}"))
        );
        let drop_in = format!("{K3S_DROP_INS}/20-cli-config-dir/a.conf");
        assert_eq!(
            with(&drop_in, "volumePluginDir: /drop-in").unwrap(),
            "/var/lib/kubelet /drop-in"
        );
        assert_eq!(
            with(K3S_CONFIG, "kubelet-arg: [root-dir=/data]").unwrap(),
            "/data /drop-in"
        );
        assert_eq!(
            with(
                &format!("{K3S_CONFIG}.d/a.yaml"),
                "kubelet-arg+: volume-plugin-dir=/flag"
            )
            .unwrap(),
            "/data /flag"
        );
    }
}
