//! Creates test pods and their volumes, runs commands in them, and reads their events.

use super::{
    Case, Node, Value, api, becomes, json, merged, text, try_lab, until, until_or_explain,
};

pub struct Pod<'a> {
    pub case: &'a Case,
    pub name: String,
    pub uid: String,
    pub node: Node,
}

pub fn volume(name: &str, kind: &str, source: Value) -> Value {
    json!({"name": name, kind: source})
}

/// Returns two volumes: a source volume of this kind, and the live volume that refers to it.
pub fn live(name: &str, kind: &str, source: Value, attributes: Value) -> [Value; 2] {
    let source_name = format!("{name}-source");
    let attributes = merged(json!({"sourceVolume": source_name}), attributes);
    let csi =
        json!({"driver": "projected.flexor.dev", "readOnly": true, "volumeAttributes": attributes});
    [volume(&source_name, kind, source), volume(name, "csi", csi)]
}

impl Case {
    /// Returns a container that mounts each volume at `/<name>`, except the source volumes.
    pub fn container(&self, volumes: &[Value]) -> Value {
        let mounted = volumes
            .iter()
            .map(|volume| text(&volume["name"]))
            .filter(|name| !name.ends_with("-source"));
        json!({
            "name": "main",
            "image": "lab.local/busybox:1",
            "command": ["sh", "-c", "trap exit TERM; sleep 9999 & wait"],
            "volumeMounts": mounted.map(|name| json!({"name": name, "mountPath": format!("/{name}")})).collect::<Vec<_>>(),
        })
    }

    /// Creates a pod, and does not wait for it. `more` is merged into the Pod.
    #[track_caller]
    pub fn launch(&self, name: &str, node: Node, volumes: &[Value], more: Value) -> Pod<'_> {
        let spec = json!({
            "nodeName": node.name,
            "automountServiceAccountToken": false,
            "dnsPolicy": "Default",
            // A sandbox with its own network takes much longer to create and to remove.
            "hostNetwork": true,
            "terminationGracePeriodSeconds": 2,
            "containers": [self.container(volumes)],
            "volumes": volumes,
        });
        let created = self.create("Pod", name, merged(json!({"spec": spec}), more));
        Pod {
            case: self,
            name: name.to_owned(),
            uid: text(&created["metadata"]["uid"]),
            node,
        }
    }

    /// Waits until the pod is Ready.
    #[track_caller]
    pub fn wait_for_pod(&self, name: &str) {
        until_or_explain(
            || api::condition(&self.get("Pod", name), "Ready"),
            |ready| ready["status"] == "True",
            || self.events(name).join("\n"),
        );
    }

    #[track_caller]
    pub fn run(&self, name: &str, node: Node, volumes: &[Value]) -> Pod<'_> {
        self.launch(name, node, volumes, json!({})).running()
    }
}

impl Pod<'_> {
    pub fn get(&self) -> Value {
        self.case.get("Pod", &self.name)
    }

    #[track_caller]
    pub fn running(self) -> Self {
        self.case.wait_for_pod(&self.name);
        self
    }

    pub fn try_exec(&self, script: &str) -> Result<String, String> {
        self.try_exec_in("", script)
    }

    /// An empty name stands for the first container.
    pub fn try_exec_in(&self, container: &str, script: &str) -> Result<String, String> {
        try_lab(&[
            "kubectl",
            "exec",
            "--quiet",
            "-n",
            &self.case.name,
            &self.name,
            &format!("--container={container}"),
            "--",
            "sh",
            "-c",
            script,
        ])
    }

    #[track_caller]
    pub fn exec(&self, script: &str) -> String {
        // A kubelet that has just started does not know its pods yet. The script has not run then.
        let is_too_early =
            |error: &String| error.contains("upgrade connection: pod does not exist");
        until(
            || self.try_exec(script),
            |outcome| !outcome.as_ref().is_err_and(is_too_early),
        )
        .unwrap()
    }

    #[track_caller]
    pub fn shows(&self, file: &str, content: &str) {
        becomes(
            || self.try_exec(&format!("cat {file}")),
            Ok(content.to_owned()),
        );
    }

    pub fn logs(&self, container: &str) -> String {
        let path = api::path(
            "Pod",
            &self.case.name,
            &format!("{}/log?container={container}", self.name),
        );
        api::send(http::Method::GET, &path, &Value::Null).unwrap_or_default()
    }

    pub fn events(&self) -> Vec<String> {
        self.case.events(&self.name)
    }

    /// Counts the pod's events whose reason starts with `reason`, including repeats.
    pub fn count_events(&self, reason: &str) -> usize {
        let events = api::list(
            "Event",
            &self.case.name,
            &format!("fieldSelector=involvedObject.name={}", self.name),
        );
        let matching = events
            .iter()
            .filter(|event| text(&event["reason"]).starts_with(reason));
        matching
            .map(|event| event["count"].as_u64().unwrap_or(1) as usize)
            .sum()
    }

    #[track_caller]
    pub fn event(&self, part: &str) -> String {
        self.case.event(&self.name, part)
    }

    /// Returns the volume's entry in `flexor volumes`, or null if it has none.
    pub fn listed(&self, volume: &str) -> Value {
        let all: Vec<Value> = serde_json::from_str(&self.node.volumes("json")).unwrap();
        all.into_iter()
            .find(|entry| entry["pod"]["uid"] == self.uid && entry["volume"] == volume)
            .unwrap_or_default()
    }

    /// Returns the target path of a CSI volume, as seen on the node.
    pub fn target(&self, volume: &str) -> String {
        format!(
            "{}/pods/{}/volumes/kubernetes.io~csi/{volume}/mount",
            self.node.kubelet_root, self.uid
        )
    }

    /// Starts to delete the pod, and does not wait.
    pub fn terminate(&self) {
        api::delete("Pod", &self.case.name, &self.name);
    }

    /// Deletes the pod, and checks that it leaves no mount, folder or record on its node.
    #[track_caller]
    pub fn delete(self) {
        self.case.delete("Pod", &self.name);
        becomes(|| self.node.traces(&self.uid), Vec::<String>::new());
    }
}
