//! Starts processes and pods that keep a volume in use from outside the volume's own pod.

use super::{Case, Node, Pod, json, volume};

/// A process on the node, named `sleep`, that has a file open. It ends when this value is dropped.
pub struct OpenFile {
    node: Node,
    pid: String,
}

impl OpenFile {
    #[track_caller]
    pub fn new(node: Node, path: &str) -> Self {
        let pid = node.run(&format!(
            "exec 3<>'{path}'; sleep 9999 >/dev/null 2>&1 & echo $!"
        ));
        Self { node, pid }
    }

    /// Returns the text by which Flexor's events identify the process.
    pub fn name(&self) -> String {
        format!("process {} (\"sleep\")", self.pid)
    }
}

impl Drop for OpenFile {
    fn drop(&mut self) {
        assert!(
            self.node.try_run(&format!("kill {}", self.pid)).is_ok() || std::thread::panicking()
        );
    }
}

impl Case {
    /// Runs a pod that behaves like a monitoring agent. Under `/host`, the pod has a private copy
    /// of each mount that is under the node's `/var/lib` when the pod starts.
    #[track_caller]
    pub fn monitor(&self, name: &str, node: Node) -> Pod<'_> {
        self.run(
            name,
            node,
            &[volume("host", "hostPath", json!({"path": "/var/lib"}))],
        )
    }
}
