//! Creates StorageClasses, claims that Flexor provisions, and pods that the scheduler places.

use super::{
    Case, NODE1, Node, Pod, Value, api, drivers::Driver, json, merged, text, until_or_explain,
};

pub const HOSTNAME: &str = "kubernetes.io/hostname";
pub const CLAIM: &str = "PersistentVolumeClaim";

impl Case {
    /// Installs a driver whose volumes are the folders `store/VOLUME@NODE` in its home, and which records its
    /// calls. `provision` and `delete` wait while the file `hold` exists there, and `provision` then fails if
    /// `fail-NODE` exists.
    #[track_caller]
    pub fn folder_driver(&self, name: &str) -> Driver<'_> {
        let folder = r#""@HOME@/store/$FLEXOR_VOLUME@$FLEXOR_NODE""#;
        let begin = r#"printf '%s\t%s\t%s\n' $FLEXOR_NODE $0 $FLEXOR_VOLUME >>@HOME@/calls
            while [ -e @HOME@/hold ]; do sleep 0.05; done"#;
        let commands = json!({
            "provision": format!("{begin}; mkdir -p -m 777 {folder}; [ ! -e @HOME@/fail-$FLEXOR_NODE ] || {{ echo disk full; exit 1; }}"),
            "mount": format!(r#"mount --bind {folder} "$FLEXOR_DIR""#),
            "delete": format!("{begin}; rm -rf {folder}"),
        });
        self.declare_commands(name, commands, json!({"topologyKey": HOSTNAME}))
            .ready()
    }

    /// Creates a class that waits for the first pod, and returns its name. `more` is merged into it.
    #[track_caller]
    pub fn class(&self, name: &str, driver: &str, more: Value) -> String {
        let name = format!("{}-{name}", self.name);
        let class = json!({
            "provisioner": "flex.flexor.dev",
            "volumeBindingMode": "WaitForFirstConsumer",
            "allowVolumeExpansion": true,
            "parameters": {"flexor.dev/driver": driver},
        });
        self.create("StorageClass", &name, merged(class, more));
        name
    }

    /// Creates a claim, and does not wait for it. `more` is merged into its spec.
    #[track_caller]
    pub fn request(&self, name: &str, class: &str, size: &str, more: Value) {
        self.create(
            CLAIM,
            name,
            json!({"spec": merged(claim_spec(class, size), more)}),
        );
    }

    /// Waits until the claim is bound, and returns its volume's name.
    #[track_caller]
    pub fn bound(&self, claim: &str) -> String {
        let found = until_or_explain(
            || self.get(CLAIM, claim),
            |found| found["status"]["phase"] == "Bound",
            || self.events(claim).join("\n"),
        );
        text(&found["spec"]["volumeName"])
    }

    /// Deletes the claim, and waits until its volume is gone.
    #[track_caller]
    pub fn delete_claim(&self, claim: &str) {
        let volume = self.bound(claim);
        self.delete(CLAIM, claim);
        wait_until_deleted(&volume);
    }

    /// Creates a pod that the scheduler places on this node, and does not wait for it.
    #[track_caller]
    pub fn schedule(&self, name: &str, node: Node, volumes: &[Value], more: Value) -> Pod<'_> {
        let placed = json!({"spec": {"nodeName": "", "nodeSelector": {HOSTNAME: node.name}}});
        self.launch(name, node, volumes, merged(placed, more))
    }

    /// Makes a folder and a bound volume on node1, as local-path-provisioner does, and returns the volume's name. `kind` is
    /// `hostPath` or `local`.
    #[track_caller]
    pub fn local_path_claim(&self, name: &str, kind: &str, folder: &str) -> String {
        self.request(name, "local-path", "1Gi", json!({}));
        let uid = text(&self.get(CLAIM, name)["metadata"]["uid"]);
        NODE1.run(&format!("[ -e '{folder}' ] || mkdir -m 777 -p '{folder}'"));
        let term = json!({"matchExpressions": [{"key": HOSTNAME, "operator": "In", "values": [NODE1.name]}]});
        let volume = json!({
            "metadata": {"annotations": {"pv.kubernetes.io/provisioned-by": "rancher.io/local-path"}},
            "spec": {
                kind: {"path": folder},
                "accessModes": ["ReadWriteOnce"],
                "capacity": {"storage": "1Gi"},
                "claimRef": {"namespace": self.name, "name": name, "uid": uid},
                "nodeAffinity": {"required": {"nodeSelectorTerms": [term]}},
                "persistentVolumeReclaimPolicy": "Delete",
                "storageClassName": "local-path",
            },
        });
        self.create("PersistentVolume", &format!("pvc-{uid}"), volume);
        self.bound(name)
    }

    /// Creates a StatefulSet of one pod, which has a claim `VOLUME-NAME-0` for each template. It goes to node1 if it can choose.
    /// `more` is merged into the pod's spec.
    pub fn stateful_set(&self, name: &str, templates: &[(&str, Value)], more: Value) {
        let templates = Vec::from_iter(
            templates
                .iter()
                .map(|(name, spec)| json!({"metadata": {"name": name}, "spec": spec})),
        );
        let volumes = Vec::from_iter(templates.iter().map(|own| own["metadata"].clone()));
        let preference = json!({"weight": 100, "preference": {"matchExpressions": [{"key": HOSTNAME, "operator": "In", "values": [NODE1.name]}]}});
        let pod = json!({
            "automountServiceAccountToken": false,
            "dnsPolicy": "Default",
            "hostNetwork": true,
            "terminationGracePeriodSeconds": 2,
            "affinity": {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [preference]}},
            "containers": [self.container(&volumes)],
        });
        let labels = json!({"app": name});
        let template = json!({"metadata": {"labels": labels}, "spec": merged(pod, more)});
        let spec = json!({"selector": {"matchLabels": labels}, "template": template, "volumeClaimTemplates": templates});
        self.create("StatefulSet", name, json!({"spec": spec}));
    }

    /// Waits until a pod of this name is Ready, and returns it.
    #[track_caller]
    pub fn pod(&self, name: &str) -> Pod<'_> {
        let is_ready = |pod: &Value| {
            api::condition(pod, "Ready")["status"] == "True"
                && pod["metadata"]["deletionTimestamp"].is_null()
        };
        let found = until_or_explain(
            || self.get("Pod", name),
            is_ready,
            || self.events(name).join("\n"),
        );
        let node = [NODE1, super::NODE2, super::NODE3]
            .into_iter()
            .find(|own| found["spec"]["nodeName"] == own.name)
            .unwrap();
        Pod {
            case: self,
            name: name.to_owned(),
            uid: text(&found["metadata"]["uid"]),
            node,
        }
    }

    /// The PersistentVolumes whose claims are or were in this namespace.
    pub fn volumes(&self) -> Vec<String> {
        let own = api::list("PersistentVolume", "", "")
            .into_iter()
            .filter(|volume| volume["spec"]["claimRef"]["namespace"] == self.name);
        own.map(|volume| text(&volume["metadata"]["name"]))
            .filter(|name| name.starts_with("pvc-"))
            .collect()
    }
}

impl Driver<'_> {
    /// The volumes for which a [`Case::folder_driver`] has a folder, once for each node.
    pub fn stored(&self) -> Vec<String> {
        let entries = std::fs::read_dir(self.home("store")).into_iter().flatten();
        let names = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap());
        let mut names: Vec<String> = names
            .map(|name| name.split('@').next().unwrap().to_owned())
            .collect();
        names.sort();
        names
    }
}

/// The class's CSIStorageCapacity for this node, once it has one.
#[track_caller]
pub fn capacity_of(class: &str, node: &str) -> Value {
    let find = || {
        let all = api::list(
            "CSIStorageCapacity",
            "flexor-system",
            &format!("labelSelector=flexor.dev/node={node}"),
        );
        all.into_iter().find(|own| own["storageClassName"] == class)
    };
    super::until(find, Option::is_some).unwrap()
}

pub fn claim_spec(class: &str, size: &str) -> Value {
    json!({"storageClassName": class, "accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": size}}})
}

pub fn clone_of(claim: &str) -> Value {
    json!({"dataSource": {"kind": CLAIM, "name": claim}})
}

/// A class that makes its volumes at once, on this node.
pub fn at_once_on(node: Node) -> Value {
    let requirement = json!({"key": HOSTNAME, "values": [node.name]});
    json!({"volumeBindingMode": "Immediate", "allowedTopologies": [{"matchLabelExpressions": [requirement]}]})
}

pub fn volume_events(volume: &str) -> String {
    let events = api::list(
        "Event",
        "default",
        &format!("fieldSelector=involvedObject.name={volume}"),
    );
    events
        .iter()
        .map(|event| format!("{}: {}\n", text(&event["reason"]), text(&event["message"])))
        .collect()
}

#[track_caller]
pub fn wait_until_deleted(volume: &str) {
    until_or_explain(
        || api::get("PersistentVolume", "", volume),
        Value::is_null,
        || volume_events(volume),
    );
}
