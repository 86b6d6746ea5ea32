//! Real PostgreSQL in a pod. Its programs are the node's.

use super::{drivers::claimed, *};

const SETUP: &str = "export PATH=$(echo /usr/lib/postgresql/*/bin | tr ' ' :):/bin:/usr/bin PGDATA=/data/db PGHOST=/tmp PGDATABASE=postgres";
const SUMS: &str = "select (select sum(abalance) from pgbench_accounts), (select sum(tbalance) from pgbench_tellers), \
                    (select sum(bbalance) from pgbench_branches), (select sum(delta) from pgbench_history), \
                    (select count(*) from pgbench_history)";

pub struct Postgres<'a>(pub Pod<'a>);

/// What a pod needs beside its volume `data`. A server that gets SIGTERM shuts down fast, as in the usual image.
pub fn pod_spec(case: &Case, data: &[Value]) -> Value {
    let of_node = |name: &str| volume(name, "hostPath", json!({"path": format!("/{name}")}));
    let loader = cfg!(target_arch = "x86_64").then(|| of_node("lib64"));
    let programs = Vec::from_iter([of_node("usr"), of_node("lib")].into_iter().chain(loader));
    let script = format!(
        "{SETUP}; [ -e $PGDATA ] || initdb --data-checksums --no-sync -A trust; chmod 700 $PGDATA; rm -f $PGDATA/postmaster.pid
         postgres -k /tmp -h '' & trap 'kill -INT $!; wait' TERM; wait"
    );
    let mounted = [&programs[..], &[json!({"name": "data"})]].concat();
    json!({
        "containers": [merged(case.container(&mounted), json!({"command": ["sh", "-ec", script]}))],
        "volumes": ([&programs, data].concat()),
        "securityContext": {"runAsUser": 65534, "fsGroup": 65534, "fsGroupChangePolicy": "OnRootMismatch"},
        "terminationGracePeriodSeconds": 30,
    })
}

impl<'a> Postgres<'a> {
    /// Starts a server on the claim, whose pod has the claim's name.
    pub fn start(case: &'a Case, claim: &str, node: Node) -> Self {
        let spec = json!({"spec": pod_spec(case, &[claimed("data", claim)])});
        Self::of(case.schedule(claim, node, &[], spec).running())
    }

    /// Waits until the server has recovered.
    pub fn of(pod: Pod<'a>) -> Self {
        let ask = || pod.try_exec(&format!("{SETUP}; pg_isready"));
        until_or_explain(ask, Result::is_ok, || pod.logs("main")).unwrap();
        Self(pod)
    }

    pub fn run(&self, script: &str) -> String {
        self.0.exec(&format!("{SETUP}; {script}"))
    }

    /// Fills the tables, and leaves pgbench running. Each unit of the scale takes 15 MiB.
    pub fn load(&self, scale: u32, options: &str) {
        self.run(&format!("pgbench -qi -s {scale} 2>&1"));
        self.keep_busy(options);
    }

    pub fn keep_busy(&self, options: &str) {
        self.run(&format!(
            "pgbench -n -c 4 -T 9999 {options} </dev/null >/tmp/pgbench 2>&1 &"
        ));
        until(
            || self.run("psql -Atc 'select count(*) > 0 from pgbench_history'"),
            |own| own == "t",
        );
    }

    /// Checks each page and index, and that the balances add up. Returns the number of transactions.
    #[track_caller]
    pub fn check(&self) -> u64 {
        self.run("pg_amcheck --install-missing --heapallindexed");
        let row = self.run(&format!("psql -Atc '{SUMS}'"));
        let (sums, count) = row.rsplit_once('|').unwrap();
        assert!(
            sums.split('|')
                .all(|own| Some(own) == sums.split('|').next()),
            "{row}"
        );
        count.parse().unwrap()
    }
}
