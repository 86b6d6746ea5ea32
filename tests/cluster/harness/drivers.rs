use std::{fs, path::PathBuf};

use super::{Case, Node, Value, api, json, kubectl, lab_folder, merged, text, until, volume};

pub const BIND: &str = include_str!("../../drivers/bind.sh");
pub const DISK: &str = include_str!("../../drivers/disk.sh");

/// A recording driver. `branches` of a `case` on the call come first, and `rest` gets the other calls.
pub fn script(branches: &str, rest: &str) -> String {
    let common = include_str!("../../drivers/common.sh")
        .replace("@SHARED@", lab_folder().join("shared").to_str().unwrap());
    format!("{common}case $1 in\n{branches}\nesac\n{rest}")
}

pub struct Driver<'a> {
    case: &'a Case,
    /// The FlexDriver's name.
    pub resource: String,
    /// As pods name it.
    pub name: String,
}

impl Case {
    /// Creates a FlexDriver that is open to inline use, and does not wait for it. `more` is merged into its spec.
    #[track_caller]
    pub fn declare(&self, name: &str, script: &str, more: Value) -> Driver<'_> {
        let driver = Driver {
            case: self,
            resource: format!("{}-{name}", self.name),
            name: format!("{}/{name}", self.name),
        };
        let open = json!({"namespaceSelector": {}, "allowedOptions": ["*"]});
        let spec =
            merged(json!({"driver": driver.name, "source": {"script": script}, "inlineVolumes": open}), more);
        self.create("FlexDriver", &driver.resource, json!({"spec": spec}));
        driver
    }

    #[track_caller]
    pub fn install(&self, name: &str, branches: &str, rest: &str) -> Driver<'_> {
        self.declare(name, &script(branches, rest), json!({})).ready()
    }

    /// A PersistentVolume and its claim, both of the returned name. `more` is merged into the volume's spec.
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

    /// `asked` is merged into the claim's spec.
    #[track_caller]
    pub fn claim_as(&self, name: &str, attributes: Value, size: &str, more: Value, asked: Value) -> String {
        let name = format!("{}-{name}", self.name);
        let spec = json!({
            "storageClassName": "flexor",
            "accessModes": ["ReadWriteOnce"],
            "capacity": {"storage": size},
            "claimRef": {"namespace": self.name, "name": name},
            "csi": {"driver": "flex.flexor.dev", "volumeHandle": format!("handle-{name}"), "volumeAttributes": attributes},
        });
        let spec = self.create("PersistentVolume", &name, json!({"spec": merged(spec, more)}))["spec"].take();
        let claim = json!({
            "storageClassName": "flexor",
            "accessModes": spec["accessModes"],
            "volumeMode": spec["volumeMode"],
            "volumeName": name,
            "resources": {"requests": {"storage": size}},
        });
        self.create("PersistentVolumeClaim", &name, json!({"spec": merged(claim, asked)}));
        until(|| self.get("PersistentVolumeClaim", &name), |claim| claim["status"]["phase"] == "Bound");
        name
    }
}

pub fn claimed(name: &str, claim: &str) -> Value {
    volume(name, "persistentVolumeClaim", json!({"claimName": claim}))
}

pub fn claimed_read_only(name: &str, claim: &str) -> Value {
    merged(claimed(name, claim), json!({"persistentVolumeClaim": {"readOnly": true}}))
}

impl Driver<'_> {
    pub fn get(&self) -> Value {
        self.case.get("FlexDriver", &self.resource)
    }

    #[track_caller]
    pub fn edit(&self, spec: Value) {
        self.case.patch("FlexDriver", &self.resource, json!({"spec": spec}));
    }

    /// Waits until the Ready condition gives this reason for the present spec. Returns the status.
    #[track_caller]
    pub fn reports(&self, reason: &str) -> Value {
        let is_right = |driver: &Value| {
            let ready = api::condition(driver, "Ready");
            ready["reason"] == reason && ready["observedGeneration"] == driver["metadata"]["generation"]
        };
        until(|| merged(self.get(), json!({"spec": null, "metadata": {"managedFields": null}})), is_right)["status"].take()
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

    /// As `kubectl describe` shows them.
    pub fn events(&self) -> String {
        let described = kubectl(&format!("describe flexdriver {}", self.resource));
        described.split("\nEvents:").nth(1).unwrap().to_owned()
    }

    pub fn inline(&self, name: &str, options: Value) -> Value {
        let attributes = merged(json!({"flexor.dev/driver": self.name}), options);
        volume(name, "csi", json!({"driver": "flex.flexor.dev", "volumeAttributes": attributes}))
    }

    pub fn native(&self, name: &str, options: Value) -> Value {
        volume(name, "flexVolume", json!({"driver": self.name, "options": options}))
    }

    pub fn folder(&self) -> String {
        self.name.replace('/', "~")
    }

    /// Its executable in the kubelet's plugin folder.
    pub fn file_on(&self, node: Node) -> String {
        format!("{}/{}/{}", node.plugin_folder, self.folder(), self.name.rsplit('/').next().unwrap())
    }

    /// A path in the folder that the driver has on every node, as `$home`.
    pub fn home(&self, path: &str) -> PathBuf {
        lab_folder().join("shared").join(self.folder()).join(path)
    }

    pub fn read(&self, path: &str) -> String {
        fs::read_to_string(self.home(path)).unwrap_or_default().trim_end().to_owned()
    }

    /// Each call so far: the host, the call, then its arguments.
    pub fn calls(&self) -> Vec<Vec<String>> {
        self.read("calls").lines().map(|line| line.split('\t').map(str::to_owned).collect()).collect()
    }

    /// The names of the calls so far, in order. It leaves out `init`, which agents and kubelets send at any time.
    pub fn sequence(&self) -> String {
        let names = self.calls().into_iter().map(|call| call[1].clone());
        names.filter(|name| name != "init").collect::<Vec<_>>().join(" ")
    }

    pub fn calls_of(&self, call: &str) -> Vec<Vec<String>> {
        self.calls().into_iter().filter(|line| line[1] == call).collect()
    }
}
