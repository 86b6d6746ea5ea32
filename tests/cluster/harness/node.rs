//! Inspects and controls the nodes of the test cluster and the agents on them.

use std::{fs, path::PathBuf};

use super::{Value, api, becomes, kubectl, lab, lab_folder, text, try_lab, until};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Node {
    pub name: &'static str,
    pub kubelet_root: &'static str,
    pub plugin_folder: &'static str,
    /// This process cannot open a virtual machine's files, and has to run commands to read them.
    pub is_virtual: bool,
}

/// This node has kubeadm's default paths, and no systemd.
pub const NODE1: Node = Node {
    name: "node1",
    kubelet_root: "/var/lib/kubelet",
    plugin_folder: "/usr/libexec/kubernetes/kubelet-plugins/volume/exec",
    is_virtual: false,
};
/// This node boots with systemd, and none of its paths is the default one.
pub const NODE2: Node = Node {
    name: "node2",
    kubelet_root: "/var/lib/k8s/kubelet",
    plugin_folder: "/var/lib/k8s/flex",
    is_virtual: false,
};
pub const NODES: [Node; 2] = [NODE1, NODE2];
/// Only `scripts/test three` has this node.
pub const NODE3: Node = Node {
    name: "node3",
    ..NODE1
};
/// Under `scripts/test vm`, this node takes the place of `NODE2`.
pub const VM: Node = Node {
    name: "node2",
    is_virtual: true,
    ..NODE1
};

impl Node {
    pub fn try_run(&self, script: &str) -> Result<String, String> {
        try_lab(&["on", self.name, "sh", "-ec", script])
    }

    #[track_caller]
    pub fn run(&self, script: &str) -> String {
        self.try_run(script)
            .unwrap_or_else(|error| panic!("{script}: {error}"))
    }

    fn proc(&self) -> PathBuf {
        assert!(!self.is_virtual);
        let identity = fs::read_to_string(lab_folder().join(self.name).join("init.pid")).unwrap();
        PathBuf::from("/proc").join(identity.split(' ').next().unwrap())
    }

    /// Translates a path on the node into one that this process can open. The result goes through
    /// the node's mounts.
    pub fn path(&self, path: &str) -> PathBuf {
        self.proc().join("root").join(path.trim_start_matches('/'))
    }

    pub fn read(&self, path: &str) -> Option<String> {
        if self.is_virtual {
            // The dot keeps the file's last newline from being trimmed.
            let text = self.try_run(&format!("cat '{path}'; echo .")).ok()?;
            return Some(text.strip_suffix('.')?.to_owned());
        }
        fs::read_to_string(self.path(path)).ok()
    }

    pub fn list(&self, folder: &str) -> Vec<String> {
        if self.is_virtual {
            let names = self.run(&format!("[ ! -d '{folder}' ] || ls -A '{folder}'"));
            return names.lines().map(str::to_owned).collect();
        }
        let entries = fs::read_dir(self.path(folder))
            .into_iter()
            .flatten()
            .flatten();
        let mut names: Vec<String> = entries
            .map(|entry| entry.file_name().into_string().unwrap())
            .collect();
        names.sort();
        names
    }

    /// Returns the lines of the node's mount table that contain `part`.
    pub fn mounts(&self, part: &str) -> Vec<String> {
        // The table shows the kubelet's root with its symlink resolved.
        let part = part.trim_start_matches(self.kubelet_root);
        let table = match self.is_virtual {
            true => self.run("cat /proc/1/mountinfo"),
            false => fs::read_to_string(self.proc().join("mountinfo")).unwrap(),
        };
        table
            .lines()
            .filter(|line| line.contains(part))
            .map(str::to_owned)
            .collect()
    }

    /// Returns Flexor's record files whose path or content contains `part`.
    pub fn records(&self, part: &str) -> Vec<String> {
        let folders = ["volumes", "devices"].map(|folder| format!("/var/lib/flexor/{folder}"));
        let files = folders.iter().flat_map(|folder| {
            self.list(folder)
                .into_iter()
                .map(move |name| format!("{folder}/{name}"))
        });
        files
            .filter(|file| {
                file.contains(part) || self.read(file).is_some_and(|record| record.contains(part))
            })
            .collect()
    }

    /// Returns the mounts, records and Flexor folders that mention `name`, which is a pod's UID or
    /// a PersistentVolume's name.
    pub fn traces(&self, name: &str) -> Vec<String> {
        let folders = ["pods", "inline"].map(|folder| format!("/var/lib/flexor/{folder}"));
        let folders = folders
            .into_iter()
            .filter(|folder| self.list(folder).iter().any(|entry| entry == name))
            .map(|folder| format!("{folder}/{name}"));
        [self.mounts(name), self.records(name), folders.collect()].concat()
    }

    pub fn agent(&self) -> Value {
        let query = format!(
            "labelSelector=app.kubernetes.io/name=flexor-agent&fieldSelector=spec.nodeName={}",
            self.name
        );
        api::list("Pod", "flexor-system", &query)
            .pop()
            .unwrap_or_default()
    }

    pub fn agent_logs(&self) -> String {
        lab(&[
            "kubectl",
            "logs",
            "-n",
            "flexor-system",
            &text(&self.agent()["metadata"]["name"]),
        ])
    }

    /// Returns the output of `flexor volumes` in this format.
    pub fn volumes(&self, format: &str) -> String {
        self.flexor(&format!("volumes --output {format}")).unwrap()
    }

    /// Returns the entries of `flexor volumes` for one driver.
    pub fn volumes_of(&self, driver: &str) -> Vec<Value> {
        let all: Vec<Value> = serde_json::from_str(&self.volumes("json")).unwrap();
        all.into_iter()
            .filter(|entry| entry["driver"] == driver)
            .collect()
    }

    /// Runs the `flexor` command in the agent's pod.
    pub fn flexor(&self, arguments: &str) -> Result<String, String> {
        let agent = text(&self.agent()["metadata"]["name"]);
        let command = format!("kubectl exec -n flexor-system {agent} -- flexor {arguments}");
        try_lab(&command.split(' ').collect::<Vec<_>>())
    }

    pub fn metrics(&self) -> String {
        self.run("curl --silent --noproxy '*' 127.0.0.1:9847/metrics")
    }

    /// Returns the PID of the agent process that has entered the node's namespaces, as seen on the
    /// node.
    pub fn agent_pid(&self) -> Option<String> {
        self.try_run("pgrep --newest --full '^/flexor agent'").ok()
    }

    /// With systemd, one supervisor always waits for the next call.
    pub fn has_calls_or_daemons(&self) -> bool {
        self.run("pgrep -cf '^bindf[s]|supervis[e]' || :")
            .parse::<u8>()
            .unwrap()
            > u8::from(*self == NODE2)
    }

    /// Deletes the agent's pod, and waits until its replacement is Ready.
    #[track_caller]
    pub fn replace_agent(&self) {
        let old = self.agent()["metadata"].clone();
        api::delete("Pod", "flexor-system", &text(&old["name"]));
        until(
            || self.agent(),
            |new| {
                new["metadata"]["uid"] != old["uid"]
                    && api::condition(new, "Ready")["status"] == "True"
            },
        );
    }

    /// Keeps the agent down until its pod is replaced, by giving the pod an image with no agent in it.
    pub fn break_agent(&self) {
        let pod = text(&self.agent()["metadata"]["name"]);
        kubectl(&format!(
            "set image -n flexor-system pod/{pod} agent=lab.local/busybox:1"
        ));
    }

    /// Sends SIGKILL to the agent, which the test image starts again at once.
    #[track_caller]
    pub fn crash_agent(&self) {
        let old = self.agent_pid().unwrap();
        self.run(&format!("kill -KILL {old}"));
        until(
            || self.agent_pid(),
            |new| new.as_ref().is_some_and(|new| *new != old),
        );
        self.wait_for_agent();
    }

    #[track_caller]
    pub fn wait_for_agent(&self) {
        becomes(
            || self.try_run("curl --silent --max-time 5 --noproxy '*' 127.0.0.1:9847/readyz"),
            Ok("ok".to_owned()),
        );
    }
}
