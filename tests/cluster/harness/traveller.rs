//! A StatefulSet whose node-local volume moves between the two nodes. Its pod appends numbered entries with checksums to a log, and
//! reports each one that is synced.

use std::{
    path::PathBuf,
    process::{Child, Stdio},
};

use super::{claims::claim_spec, *};

/// The pod goes on from the log's length. So a lost entry, or a second copy in use, makes it report a number twice.
pub const WRITER: &str = r#"trap exit TERM; touch /data/log; sync /data; n=$(wc -l </data/log)
    while n=$((n + 1)); do
        echo "$n $(printf %s $n | sha256sum | cut -c -64)" | dd conv=fsync status=none >>/data/log || exit
        echo $n >>/reports/$VOLUME.synced; sleep 0.3
    done"#;

/// Returns the number of synced entries.
#[track_caller]
pub fn check_log(log: &str, reports: &str) -> usize {
    use sha2::{Digest, Sha256};
    for (line, n) in log.lines().zip(1_usize..) {
        assert_eq!(
            line,
            format!("{n} {}", hex::encode(Sha256::digest(n.to_string())))
        );
    }
    let synced: Vec<usize> = reports.lines().map(|n| n.parse().unwrap()).collect();
    assert!(
        synced.is_sorted_by(|a, b| a < b) && synced.last() <= Some(&log.lines().count()),
        "{synced:?}"
    );
    synced.len()
}

pub struct Traveller<'a> {
    case: &'a Case,
    pub pod: String,
    pub claim: String,
    pub volume: String,
    reports: PathBuf,
    /// Where it is, or where it is going.
    pub node: Node,
    plugin: Option<Child>,
    pub moves: usize,
}

impl<'a> Traveller<'a> {
    pub fn start(case: &'a Case, name: &str, class: &str) -> Self {
        let folder = lab_folder().join("shared").join(&case.name);
        std::fs::create_dir_all(&folder).unwrap();
        let reports = volume("reports", "hostPath", json!({"path": folder}));
        let writer =
            json!({"command": ["sh", "-c", WRITER], "env": [{"name": "VOLUME", "value": name}]});
        let container = merged(
            case.container(&[json!({"name": "data"}), reports.clone()]),
            writer,
        );
        case.stateful_set(
            name,
            &[("data", claim_spec(class, "16Mi"))],
            json!({"containers": [container], "volumes": [reports]}),
        );
        let (pod, claim) = (format!("{name}-0"), format!("data-{name}-0"));
        let (node, volume, reports) = (
            case.pod(&pod).node,
            case.bound(&claim),
            folder.join(format!("{name}.synced")),
        );
        Self {
            case,
            pod,
            claim,
            volume,
            reports,
            node,
            plugin: None,
            moves: 0,
        }
    }

    pub fn other_node(&self) -> Node {
        NODES[usize::from(self.node == NODE1)]
    }

    /// Starts `kubectl flexor move` to the other node, and does not wait.
    pub fn leave(&mut self) {
        self.node = self.other_node();
        self.run_plugin();
    }

    /// Kills the plugin if it still runs, and starts it again.
    pub fn run_plugin(&mut self) {
        self.stop_plugin();
        let mut command = plugin::command(&format!(
            "flexor move {} --to {} -n {}",
            self.claim, self.node.name, self.case.name
        ));
        self.plugin = Some(command.stdout(Stdio::null()).spawn().unwrap());
    }

    fn stop_plugin(&mut self) {
        if let Some(mut child) = self.plugin.take() {
            child.kill().and_then(|()| child.wait()).unwrap();
        }
    }

    /// A move that a fault has sent back is asked for again.
    pub fn has_arrived(&mut self) -> bool {
        match self
            .plugin
            .as_mut()
            .map(|own| own.try_wait().unwrap().map(|own| own.success()))
        {
            Some(Some(true)) => (self.plugin, self.moves) = (None, self.moves + 1),
            Some(Some(false)) => self.run_plugin(),
            _ => {}
        }
        self.plugin.is_none()
    }

    pub fn state(&self) -> String {
        text(
            &api::get("PersistentVolume", "", &self.volume)["metadata"]["annotations"]["flexor.dev/move-state"],
        )
    }

    /// Waits until the move has come at least this far.
    pub fn reaches(&mut self, phase: &str) {
        let later = ["Copying", "Switched", "HandingOver", "Deleting"]
            .into_iter()
            .skip_while(|own| *own != phase);
        let later = Vec::from_iter(later.map(|own| format!("\"{own}\"")));
        until(
            || (self.has_arrived(), self.state()),
            |(has_arrived, state)| *has_arrived || later.iter().any(|own| state.contains(own)),
        );
    }

    fn synced(&self) -> String {
        std::fs::read_to_string(&self.reports).unwrap_or_default()
    }

    /// Waits until the pod writes on the new node, and checks the log. Returns the number of synced entries.
    #[track_caller]
    pub fn arrive(&mut self) -> usize {
        let (case, names) = (self.case, [self.claim.clone(), self.pod.clone()]);
        let explain = || {
            names
                .each_ref()
                .map(|own| case.events(own).join("\n"))
                .join("\n")
        };
        until_or_explain(
            || (self.has_arrived(), self.state()),
            |(has_arrived, _)| *has_arrived,
            explain,
        );
        let before = self.synced().len();
        until_or_explain(|| self.synced().len(), |now| *now != before, explain);
        let (pod, reports) = (case.pod(&self.pod), self.synced());
        assert_eq!(pod.node, self.node);
        check_log(
            &until(|| pod.try_exec("cat /data/log"), Result::is_ok).unwrap(),
            &reports,
        )
    }

    /// For a volume of `flexor/local`, waits until only its own node has anything of it.
    #[track_caller]
    pub fn assert_nothing_is_left_over(&self) {
        let has_folder = |node: Node| {
            node.try_run(&format!("test -e /var/lib/flexor-local/{}", self.volume))
                .is_ok()
        };
        becomes(
            || [self.node, self.other_node()].map(has_folder),
            [true, false],
        );
        becomes(
            || kubectl("get flextasks,configmaps -n flexor-system -o json").contains(&self.volume),
            false,
        );
    }

    pub fn delete(self) {
        self.case
            .delete("StatefulSet", self.pod.trim_end_matches("-0"));
        self.case.delete_claim(&self.claim);
    }
}

impl Drop for Traveller<'_> {
    fn drop(&mut self) {
        self.stop_plugin();
    }
}
