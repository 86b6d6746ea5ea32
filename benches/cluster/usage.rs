//! Measures the memory, CPU time and connections of the first node's agent, and Flexor's API
//! writes.

use crate::harness::*;

/// Runs a script for each of the agent's processes, and adds up the numbers that it prints. `$proc`
/// is the process's folder in `/proc`.
fn sum(script: &str) -> f64 {
    let each = format!(
        "for pid in $(pgrep -f '^/flexor (agent|supervise)'); do proc=/proc/$pid; {script}; done"
    );
    NODE1
        .run(&each)
        .split_whitespace()
        .map(|number| number.parse::<f64>().unwrap())
        .sum()
}

fn mebibytes(field: &str) -> f64 {
    sum(&format!(
        "awk '/^{field}:/ {{ print $2 / 1024 }}' $proc/status"
    ))
}

/// Returns the resident memory, and how much of it is anonymous (not mapped from the program's
/// file).
pub fn memory() -> String {
    format!(
        "{:.1} MiB ({:.1} anonymous)",
        mebibytes("VmRSS"),
        mebibytes("RssAnon")
    )
}

pub fn reset_peak_memory() {
    sum("echo 5 >$proc/clear_refs");
}

pub fn peak_memory() -> String {
    format!("{:.1} MiB", mebibytes("VmHWM"))
}

/// Returns the agent's CPU time, including that of driver calls.
pub fn cpu_seconds() -> f64 {
    sum("awk '{ print ($14 + $15 + $16 + $17) / 100 }' $proc/stat")
}

/// Returns the number of bytes that the agent and its driver calls have read.
pub fn bytes_read() -> f64 {
    sum("awk '/^rchar:/ { print $2 }' $proc/io")
}

pub fn connections() -> f64 {
    sum(r#"ss -Htnp state established 'dport = :443' | grep -c "pid=$pid," || :"#)
}

/// Returns the API server's count of writes to the resources that Flexor writes, except Leases,
/// plus the number of Flexor's events.
pub fn writes() -> u64 {
    let metrics = api::send(http::Method::GET, "/metrics", &Value::Null).unwrap();
    let has = |line: &str, label: &str, values: &[&str]| {
        values
            .iter()
            .any(|value| line.contains(&format!(",{label}=\"{value}\"")))
    };
    let is_counted = |line: &&str| {
        let is_own = has(
            line,
            "resource",
            &[
                "flexnodes",
                "flextasks",
                "flexuses",
                "csistoragecapacities",
                "flexdrivers",
                "controllerrevisions",
            ],
        ) || has(line, "resource", &["nodes"]) && has(line, "subresource", &[""]);
        line.starts_with("apiserver_request_total{")
            && is_own
            && has(line, "verb", &["POST", "PUT", "PATCH", "APPLY", "DELETE"])
    };
    // Kubelets write events too, so Flexor's own are counted by their source.
    let events = ["flexor-controller", "flexor-agent"].map(|source| {
        let all = api::send(
            http::Method::GET,
            &format!("/api/v1/events?fieldSelector=source={source}"),
            &Value::Null,
        );
        let all: Value = serde_json::from_str(&all.unwrap()).unwrap();
        items(&all["items"])
            .iter()
            .map(|event| event["count"].as_u64().unwrap())
            .sum::<u64>()
    });
    events.iter().sum::<u64>()
        + metrics
            .lines()
            .filter(is_counted)
            .map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap() as u64)
            .sum::<u64>()
}

/// Returns the leading controller's peak resident memory in MiB, and its CPU time in seconds.
pub fn leader_usage() -> (f64, f64) {
    let leader = leader();
    let script = format!(
        "for pid in $(pgrep -f '^/flexor controller'); do ! grep -qz HOSTNAME={leader} /proc/$pid/environ || \
         echo $(awk '/VmHWM/ {{ print $2 / 1024 }}' /proc/$pid/status) $(awk '{{ print ($14 + $15) / 100 }}' /proc/$pid/stat); done"
    );
    let found = NODES.map(|node| node.run(&script)).concat();
    found
        .split_once(' ')
        .map(|(memory, time)| (memory.parse().unwrap(), time.parse().unwrap()))
        .unwrap()
}

/// Stops kube-controller-manager or kube-scheduler for good.
pub fn stop(program: &str) {
    let pattern = format!("^{program} .*--kubeconfig={}/", lab_folder().display());
    lab(&[
        "run",
        "kill",
        "-STOP",
        &lab(&["run", "pgrep", "--full", &pattern]),
    ]);
}
