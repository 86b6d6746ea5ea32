//! This part of the soak test keeps moving a disk between the nodes while something holds the disk
//! in use. Its pods append numbered entries with checksums to a log, and report each entry once it
//! is synced.

use super::*;
use crate::harness::traveller::{WRITER, check_log};

/// Branches for a driver that gives each attachment its own loop device, and so its own cache, as a
/// disk on a second machine would have.
pub const SEPARATE_DEVICES: &str = r#"attach) image=$home/$(option "$2" kubernetes.io/pvOrVolumeName).img
        [ -e "$image" ] || truncate -s 16M "$image"
        [ -s "$image.$3" ] || losetup --find --show "$image" >"$image.$3"
        ok "\"device\":\"$(cat "$image.$3")\"" ;;
    isattached) unsupported ;;
    detach) device=$(cat "$home/$2.img.$3") || ok
        perl -MFcntl -e 'sysopen(F, $ARGV[0], O_EXCL) or exit 1' "$device" || touch "$home/detached-in-use"
        rm "$home/$2.img.$3"; try losetup --detach "$device"; ok ;;"#;

enum Holder<'a> {
    /// A file that is open on the host, and the time when it was opened. It is closed a few seconds
    /// later.
    File(
        #[allow(dead_code, reason = "dropping it closes the file")] OpenFile,
        std::time::Instant,
    ),
    /// Another pod's copy of the mount, which stays until the disk has moved.
    Copy(Pod<'a>),
}

pub struct MovingLog<'a> {
    case: &'a Case,
    driver: &'a Driver<'a>,
    claim: String,
    pod: Pod<'a>,
    holder: Option<Holder<'a>>,
    /// The number of the current pod. It also selects the node and the kind of holder.
    turn: usize,
    pub moves: usize,
}

impl<'a> MovingLog<'a> {
    pub fn start(case: &'a Case, driver: &'a Driver<'a>, turn: usize) -> Self {
        let claim = case.claim(&format!("log{turn}"), driver, "16Mi", json!({}));
        let pod = Self::launch(case, driver, &claim, turn);
        Self {
            case,
            driver,
            claim,
            pod,
            holder: None,
            turn,
            moves: 0,
        }
    }

    fn launch(case: &'a Case, driver: &Driver, claim: &str, turn: usize) -> Pod<'a> {
        let volumes = [
            claimed("data", claim),
            volume("reports", "hostPath", json!({"path": driver.home("")})),
        ];
        let writer =
            json!({"command": ["sh", "-c", WRITER], "env": [{"name": "VOLUME", "value": claim}]});
        let spec = json!({"spec": {"containers": [merged(case.container(&volumes), writer)]}});
        case.launch(&format!("{claim}-{turn}"), NODES[turn % 2], &volumes, spec)
    }

    /// Takes the next step if it is due. Returns whether the disk has arrived on a node.
    pub fn step(&mut self, moves_on: bool) -> bool {
        self.holder.take_if(
            |holder| matches!(holder, Holder::File(_, since) if since.elapsed().as_secs() >= 4),
        );
        if api::condition(&self.pod.get(), "Ready")["status"] != "True" {
            return false;
        }
        if let Some(Holder::Copy(monitor)) = self.holder.take() {
            monitor.terminate();
        }
        if moves_on {
            self.holder = Some(self.hold());
            self.pod.terminate();
            (self.turn, self.moves) = (self.turn + 1, self.moves + 1);
            self.pod = Self::launch(self.case, self.driver, &self.claim, self.turn);
        }
        true
    }

    fn hold(&self) -> Holder<'a> {
        // Use a copy of the mount in turns 1 and 2 of every four, so that each node gets both kinds
        // of holder.
        if matches!(self.turn % 4, 1 | 2) {
            return Holder::Copy(
                self.case
                    .monitor(&format!("{}-monitor", self.pod.name), self.pod.node),
            );
        }
        let file = OpenFile::new(
            self.pod.node,
            &format!("{}/held", self.pod.target(&self.claim)),
        );
        Holder::File(file, std::time::Instant::now())
    }

    /// Ends the last pod, and checks the disk. Returns the number of synced entries.
    pub fn finish(mut self) -> usize {
        becomes(|| self.step(false), true);
        let reports = format!("{}.synced", self.claim);
        let before = self.driver.read(&reports);
        until(|| self.driver.read(&reports), |now| *now != before);
        self.pod.delete();
        let image = self
            .driver
            .home(&format!("{}.img", self.claim))
            .display()
            .to_string();
        becomes(|| NODE1.run(&format!("losetup --associated {image}")), "");
        assert!(!self.driver.home("detached-in-use").exists());

        lab(&["run", "e2fsck", "-fn", &image]);
        let log = lab(&["run", "debugfs", "-R", "cat log", &image]);
        check_log(&log, &self.driver.read(&reports))
    }
}
