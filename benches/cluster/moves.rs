//! Measures how long PostgreSQL under pgbench makes no commit: in a restart, in a move, and when it is stopped for rsync.

use std::time::Duration;

use crate::{
    harness::{
        claims::claim_spec,
        plugin::with_plugin,
        postgres::{Postgres, pod_spec},
        *,
    },
    local::install_drivers,
    percentile, row,
};

const ROUNDS: usize = 3;
/// These give tables of 200 MiB and of 2 GiB.
const SCALES: [u32; 2] = [14, 140];
/// It begins with the pod, so that the first commit does not wait for the benchmark.
const FIRST_COMMIT: &str = r#"(export PATH=$(echo /usr/lib/postgresql/*/bin):/bin:/usr/bin
    until psql -h /tmp postgres -c "insert into pgbench_history (delta, mtime) values (0, now())"; do sleep 0.02; done) >/dev/null 2>&1 &"#;

/// Runs the disturbance under load, and returns the longest time between two commits since just before it.
fn gap(case: &Case, pod: &str, disturb: impl FnOnce()) -> Duration {
    let old = Postgres::of(case.pod(pod));
    old.keep_busy("");
    std::thread::sleep(Duration::from_secs(5));
    let since = old.run("psql -Atc 'select now()::timestamp'");
    disturb();
    until(|| case.pod(pod).uid, |uid| *uid != old.0.uid);
    let new = Postgres::of(case.pod(pod));
    becomes(
        || {
            new.run(&format!("psql -Atc \"select count(*) from pgbench_history where tid is null and mtime > '{since}'\""))
        },
        "1",
    );
    let gaps = format!(
        "select mtime - lag(mtime) over (order by mtime) as gap from pgbench_history where mtime > timestamp '{since}' - interval '1s'"
    );
    Duration::from_secs_f64(
        new.run(&format!(
            "psql -Atc \"select extract(epoch from max(gap)) from ({gaps}) as gaps\""
        ))
        .parse()
        .unwrap(),
    )
}

/// The usual way: it stops the pod, copies its folder to the other node over ssh, and starts the pod.
fn stop_and_rsync(case: &Case, name: &str, folder: &str) {
    let node = case.pod(&format!("{name}-0")).node;
    case.patch("StatefulSet", name, json!({"spec": {"replicas": 0}}));
    becomes(|| case.get("Pod", &format!("{name}-0")), Value::Null);
    let (key, address) = (
        key(),
        if node == NODE1 {
            "10.96.1.2"
        } else {
            "10.96.1.1"
        },
    );
    let ssh =
        format!("ssh -p 2222 -i {key} -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null");
    node.run(&format!(
        "rsync -aHAXS -e '{ssh}' {folder}/ {address}:/var/lib/rsync-copy; sync"
    ));
    case.patch("StatefulSet", name, json!({"spec": {"replicas": 1}}));
}

fn key() -> String {
    lab_folder().join("shared/ssh-key").display().to_string()
}

pub fn run() {
    let (case, key) = (Case::exclusive("moves"), key());
    install_drivers();
    NODE1.run(&format!("ssh-keygen -q -t ed25519 -N '' -f {key}"));
    for node in NODES {
        node.run(&format!("mkdir -p /run/sshd; /usr/sbin/sshd -p 2222 -f /dev/null -h {key} -o AuthorizedKeysFile={key}.pub -o StrictModes=no"));
    }
    let class = case.class("local", "flexor/local", json!({}));
    for scale in SCALES {
        let (name, mut spec) = (format!("db{scale}"), pod_spec(&case, &[]));
        let script = &mut spec["containers"][0]["command"][2];
        *script = format!("{FIRST_COMMIT}\n{}", text(script)).into();
        case.stateful_set(&name, &[("data", claim_spec(&class, "8Gi"))], spec);
        let (pod, claim) = (format!("{name}-0"), format!("data-{name}-0"));
        Postgres::of(case.pod(&pod))
            .run(&format!("pgbench -qi -s {scale} 2>&1; psql -c checkpoint"));
        let folder = format!("/var/lib/flexor-local/{}", case.bound(&claim));
        let rounds = [(); ROUNDS].map(|()| {
            let other = NODES[usize::from(case.pod(&pod).node == NODE1)].name;
            let times = [
                gap(&case, &pod, || case.pod(&pod).terminate()),
                gap(&case, &pod, || {
                    drop(
                        with_plugin(&format!(
                            "flexor move {claim} --to {other} -n {}",
                            case.name
                        ))
                        .expect(0),
                    )
                }),
                gap(&case, &pod, || stop_and_rsync(&case, &name, &folder)),
            ];
            NODES
                .iter()
                .for_each(|node| drop(node.run("rm -rf /var/lib/rsync-copy; sync")));
            times
        });
        for (index, what) in ["A restart", "A move", "Stop, rsync and start"]
            .into_iter()
            .enumerate()
        {
            let times = rounds.map(|own| own[index]);
            row(
                format!("{what}, at scale {scale}"),
                format!("p50 {:.2?} of {times:.2?}", percentile(&times, 50)),
            );
        }
        case.delete("StatefulSet", &name);
        case.delete_claim(&claim);
    }
}
