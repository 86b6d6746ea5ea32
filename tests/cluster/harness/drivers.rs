//! Creates FlexDrivers that record their calls, and the volumes and claims that use them.

use std::{fs, path::PathBuf};

use super::{
    Case, Node, Value, api, json, kubectl, lab, lab_folder, merged, repository, text, until, volume,
};

pub const BIND: &str = include_str!("../../drivers/bind.sh");
pub const DISK: &str = include_str!("../../drivers/disk.sh");

/// Returns the script of a driver that records its calls. `branches` are shell `case` branches that
/// match on the call's name and run first. `rest` handles the other calls.
pub fn script(branches: &str, rest: &str) -> String {
    let common = include_str!("../../drivers/common.sh")
        .replace("@SHARED@", lab_folder().join("shared").to_str().unwrap());
    format!("{common}case $1 in\n{branches}\nesac\n{rest}")
}

pub struct Driver<'a> {
    case: &'a Case,
    /// The FlexDriver's name.
    pub resource: String,
    /// The driver's name as pods write it: `vendor/name`.
    pub name: String,
}

impl Case {
    /// Creates a FlexDriver that allows inline volumes, and does not wait until it is Ready. `more`
    /// is merged into its spec.
    #[track_caller]
    pub fn declare(&self, name: &str, script: &str, more: Value) -> Driver<'_> {
        let driver = Driver {
            case: self,
            resource: format!("{}-{name}", self.name),
            name: format!("{}/{name}", self.name),
        };
        let open = json!({"namespaceSelector": {}, "allowedOptions": ["*"]});
        let spec = merged(
            json!({"driver": driver.name, "source": {"script": script}, "kubeletPlugin": "Direct", "inlineVolumes": open}),
            more,
        );
        self.create("FlexDriver", &driver.resource, json!({"spec": spec}));
        driver
    }

    /// Like [`Self::declare`], for a driver that is made of commands. In them, `@HOME@` stands for
    /// [`Driver::home`].
    #[track_caller]
    pub fn declare_commands(&self, name: &str, commands: Value, more: Value) -> Driver<'_> {
        let home = lab_folder().join(format!("shared/{}~{name}", self.name));
        fs::create_dir_all(&home).unwrap();
        let commands: Value = serde_json::from_str(
            &commands
                .to_string()
                .replace("@HOME@", home.to_str().unwrap()),
        )
        .unwrap();
        let mut spec = merged(json!({"commands": commands}), more);
        spec["source"] = Value::Null;
        self.declare(name, "", spec)
    }

    /// Installs a driver that serves the node's `/srv/node/CASE` with bindfs. The file `refuse` there makes its
    /// mount fail.
    #[track_caller]
    pub fn bindfs_driver(&self) -> Driver<'_> {
        let mount = format!(
            r#"store=/srv/node/{}; [ ! -e $store/refuse ]; mkdir -p $store; echo here >$store/marker
               echo $$ >"$FLEXOR_STATE/pid"; ln -sfn "$FLEXOR_STATE/pid" $store/.pid-$FLEXOR_POD-$FLEXOR_VOLUME_NAME
               exec bindfs -f $store "$FLEXOR_DIR""#,
            self.name
        );
        self.declare_commands("bindfs", json!({"mount": mount}), json!({}))
            .ready()
    }

    /// Returns a script that kills the daemon of a [`Self::bindfs_driver`]. The names may be shell patterns.
    pub fn kill_script(&self, pod: &str, volume: &str) -> String {
        format!(
            "kill -KILL $(cat /srv/node/{}/.pid-{pod}-{volume})",
            self.name
        )
    }

    /// Gives the nodes an image with these of the machine's programs, and returns its name. `setup` runs
    /// in the image's folder first.
    #[track_caller]
    pub fn root_image(&self, name: &str, setup: &str, programs: &str) -> String {
        let image = format!("lab.local/{}-{name}:1", self.name);
        let (script, archive) = (
            repository().join("tests/drivers/root-image.sh"),
            tempfile::NamedTempFile::new().unwrap(),
        );
        let archive = archive.path().to_str().unwrap();
        let pack = format!(r#"{} {image} "$1" {programs} >{archive}"#, script.display());
        lab(&["run", "sh", "-c", &pack, "sh", setup]);
        lab(&["load", archive]);
        image
    }

    #[track_caller]
    pub fn install(&self, name: &str, branches: &str, rest: &str) -> Driver<'_> {
        self.declare(name, &script(branches, rest), json!({}))
            .ready()
    }

    /// Creates a PersistentVolume and its claim, and returns the name that they share. `more` is
    /// merged into the volume's spec.
    #[track_caller]
    pub fn claim(&self, name: &str, driver: &Driver, size: &str, more: Value) -> String {
        self.claim_with(
            name,
            json!({"flexor.dev/driver": driver.name, "size": size.trim_end_matches('i')}),
            size,
            more,
        )
    }

    #[track_caller]
    pub fn claim_with(&self, name: &str, attributes: Value, size: &str, more: Value) -> String {
        self.claim_as(name, attributes, size, more, json!({}))
    }

    /// Works like `claim_with`, and also merges `claim_spec` into the claim's spec.
    #[track_caller]
    pub fn claim_as(
        &self,
        name: &str,
        attributes: Value,
        size: &str,
        more: Value,
        claim_spec: Value,
    ) -> String {
        let name = format!("{}-{name}", self.name);
        let spec = json!({
            "storageClassName": "flexor",
            "accessModes": ["ReadWriteOnce"],
            "capacity": {"storage": size},
            "claimRef": {"namespace": self.name, "name": name},
            "csi": {"driver": "flex.flexor.dev", "volumeHandle": format!("handle-{name}"), "volumeAttributes": attributes},
        });
        let spec = self.create(
            "PersistentVolume",
            &name,
            json!({"spec": merged(spec, more)}),
        )["spec"]
            .take();
        let claim = json!({
            "storageClassName": "flexor",
            "accessModes": spec["accessModes"],
            "volumeMode": spec["volumeMode"],
            "volumeName": name,
            "resources": {"requests": {"storage": size}},
        });
        self.create(
            "PersistentVolumeClaim",
            &name,
            json!({"spec": merged(claim, claim_spec)}),
        );
        until(
            || self.get("PersistentVolumeClaim", &name),
            |claim| claim["status"]["phase"] == "Bound",
        );
        name
    }
}

pub fn claimed(name: &str, claim: &str) -> Value {
    volume(name, "persistentVolumeClaim", json!({"claimName": claim}))
}

pub fn claimed_read_only(name: &str, claim: &str) -> Value {
    merged(
        claimed(name, claim),
        json!({"persistentVolumeClaim": {"readOnly": true}}),
    )
}

impl Driver<'_> {
    pub fn get(&self) -> Value {
        self.case.get("FlexDriver", &self.resource)
    }

    #[track_caller]
    pub fn edit(&self, spec: Value) {
        self.case
            .patch("FlexDriver", &self.resource, json!({"spec": spec}));
    }

    /// Waits until the Ready condition has this reason for the current generation. Returns the
    /// status.
    #[track_caller]
    pub fn reports(&self, reason: &str) -> Value {
        let is_expected = |driver: &Value| {
            let ready = api::condition(driver, "Ready");
            ready["reason"] == reason
                && ready["observedGeneration"] == driver["metadata"]["generation"]
        };
        until(
            || {
                merged(
                    self.get(),
                    json!({"spec": null, "metadata": {"managedFields": null}}),
                )
            },
            is_expected,
        )["status"]
            .take()
    }

    #[track_caller]
    pub fn message(&self, reason: &str) -> String {
        text(&self.reports(reason)["conditions"][0]["message"])
    }

    #[track_caller]
    pub fn ready(self) -> Self {
        self.reports("Probed");
        self
    }

    /// Returns the FlexDriver's events, as `kubectl describe` shows them.
    pub fn events(&self) -> String {
        let described = kubectl(&format!("describe flexdriver {}", self.resource));
        described.split("\nEvents:").nth(1).unwrap().to_owned()
    }

    pub fn inline(&self, name: &str, options: Value) -> Value {
        let attributes = merged(json!({"flexor.dev/driver": self.name}), options);
        volume(
            name,
            "csi",
            json!({"driver": "flex.flexor.dev", "volumeAttributes": attributes}),
        )
    }

    pub fn native(&self, name: &str, options: Value) -> Value {
        volume(
            name,
            "flexVolume",
            json!({"driver": self.name, "options": options}),
        )
    }

    pub fn folder(&self) -> String {
        self.name.replace('/', "~")
    }

    /// Returns the path of the driver's executable in the kubelet's plugin folder.
    pub fn file_on(&self, node: Node) -> String {
        format!(
            "{}/{}/{}",
            node.plugin_folder,
            self.folder(),
            self.name.rsplit('/').next().unwrap()
        )
    }

    /// Returns a path in the driver's shared folder. The script sees that folder as `$home` on
    /// every node.
    pub fn home(&self, path: &str) -> PathBuf {
        lab_folder().join("shared").join(self.folder()).join(path)
    }

    pub fn read(&self, path: &str) -> String {
        fs::read_to_string(self.home(path))
            .unwrap_or_default()
            .trim_end()
            .to_owned()
    }

    /// Returns the calls so far. Each entry holds the host, the call's name, then its arguments.
    pub fn calls(&self) -> Vec<Vec<String>> {
        self.read("calls")
            .lines()
            .map(|line| line.split('\t').map(str::to_owned).collect())
            .collect()
    }

    /// Returns the names of the calls so far, in order. `init` is left out, because agents and
    /// kubelets send it at any time.
    pub fn sequence(&self) -> String {
        let names = self.calls().into_iter().map(|call| call[1].clone());
        names
            .filter(|name| name != "init")
            .collect::<Vec<_>>()
            .join(" ")
    }

    pub fn calls_of(&self, call: &str) -> Vec<Vec<String>> {
        self.calls()
            .into_iter()
            .filter(|line| line[1] == call)
            .collect()
    }
}
