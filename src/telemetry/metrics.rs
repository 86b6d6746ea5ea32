//! Defines the Prometheus metrics. `docs/reference/monitoring.md` lists them, and their names and labels must
//! stay stable.

use std::{
    fmt,
    sync::{LazyLock, Mutex},
    time::Duration,
};

use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, EncodeLabelSet, text},
    metrics::{MetricType, counter::Counter, family::Family, gauge::Gauge, histogram::Histogram},
    registry::{Metric, Registry},
};
use serde::{Deserialize, Serialize};

use crate::support::lock;

const CALL_BUCKETS: [f64; 10] = [0.01, 0.05, 0.1, 0.5, 1.0, 5.0, 15.0, 60.0, 180.0, 600.0];
const UPDATE_BUCKETS: [f64; 10] = [
    0.0001, 0.0005, 0.001, 0.005, 0.01, 0.05, 0.25, 1.0, 10.0, 60.0,
];

pub type Labels = Vec<(&'static str, String)>;

#[derive(Clone, Debug, Hash, PartialEq, Eq, EncodeLabelSet, Serialize, Deserialize)]
pub struct CallLabels {
    pub driver: String,
    pub call: String,
    pub outcome: String,
}

static REGISTRY: LazyLock<Mutex<Registry>> =
    LazyLock::new(|| Mutex::new(Registry::with_prefix("flexor")));

static CALLS: LazyLock<Family<CallLabels, Counter>> =
    LazyLock::new(|| registered("driver_calls", "Calls of drivers", Family::default()));
static CALL_DURATIONS: LazyLock<Family<CallLabels, Histogram>> = LazyLock::new(|| {
    let family = Family::<_, _>::new_with_constructor(|| Histogram::new(CALL_BUCKETS));
    registered(
        "driver_call_duration_seconds",
        "How long calls of drivers took",
        family,
    )
});
pub static UPDATE_DURATIONS: LazyLock<Histogram> = LazyLock::new(|| {
    let help = "From hearing of a change until a live volume shows it";
    registered(
        "live_update_duration_seconds",
        help,
        Histogram::new(UPDATE_BUCKETS),
    )
});
pub static WATCHES: LazyLock<Family<Labels, Gauge>> =
    LazyLock::new(|| registered("watches", "Watches of the API server", Family::default()));

static CSI_DURATIONS: LazyLock<Family<Labels, Histogram>> = LazyLock::new(|| {
    let family = Family::<_, _>::new_with_constructor(|| Histogram::new(CALL_BUCKETS));
    registered(
        "csi_request_duration_seconds",
        "How long CSI requests took",
        family,
    )
});
static RECONCILE_DURATIONS: LazyLock<Family<Labels, Histogram>> = LazyLock::new(|| {
    let family = Family::<_, _>::new_with_constructor(|| Histogram::new(UPDATE_BUCKETS));
    registered(
        "reconcile_duration_seconds",
        "How long reconciles took",
        family,
    )
});
static RECONCILE_ERRORS: LazyLock<Family<Labels, Counter>> = LazyLock::new(|| {
    registered(
        "reconcile_errors",
        "Reconciles that failed",
        Family::default(),
    )
});

static TASKS: LazyLock<Family<Labels, Counter>> = LazyLock::new(|| {
    registered(
        "provisioning_tasks",
        "Provision, clone and delete tasks that have ended",
        Family::default(),
    )
});
static PROVISIONING_DURATIONS: LazyLock<Family<Labels, Histogram>> = LazyLock::new(|| {
    let family = Family::<_, _>::new_with_constructor(|| Histogram::new(CALL_BUCKETS));
    let help = "From seeing a claim until its PersistentVolume exists";
    registered("provisioning_duration_seconds", help, family)
});
pub static PROVISIONING_BACKLOG: LazyLock<Family<Labels, Gauge>> = LazyLock::new(|| {
    let help = "Claims and volumes that wait for provisioning or deletion";
    registered("provisioning_backlog", help, Family::default())
});

static HEALINGS: LazyLock<Family<Labels, Counter>> = LazyLock::new(|| {
    registered(
        "healings",
        "Attempts to heal a mount whose daemon has died",
        Family::default(),
    )
});

fn registered<M: Metric + Clone>(name: &str, help: &str, metric: M) -> M {
    lock(&REGISTRY).register(name, help, metric.clone());
    metric
}

pub fn driver_call(labels: &CallLabels, took: Duration) {
    CALLS.get_or_create(labels).inc();
    CALL_DURATIONS
        .get_or_create(labels)
        .observe(took.as_secs_f64());
}

pub fn csi_request(plugin: &str, method: &str, code: &str, took: Duration) {
    let labels = vec![
        ("plugin", plugin.to_owned()),
        ("method", method.to_owned()),
        ("code", code.to_owned()),
    ];
    CSI_DURATIONS
        .get_or_create(&labels)
        .observe(took.as_secs_f64());
}

pub fn reconcile(reconciler: &str, has_failed: bool, took: Duration) {
    let labels = vec![("reconciler", reconciler.to_owned())];
    RECONCILE_DURATIONS
        .get_or_create(&labels)
        .observe(took.as_secs_f64());
    RECONCILE_ERRORS
        .get_or_create(&labels)
        .inc_by(has_failed.into());
}

pub fn reconcile_failed(reconciler: &str) {
    RECONCILE_ERRORS
        .get_or_create(&vec![("reconciler", reconciler.to_owned())])
        .inc();
}

pub fn task(driver: &str, action: &str, outcome: &str) {
    let labels = [("driver", driver), ("action", action), ("outcome", outcome)];
    TASKS
        .get_or_create(&labels.map(|(name, value)| (name, value.to_owned())).into())
        .inc();
}

pub fn provisioned(driver: &str, took: Duration) {
    PROVISIONING_DURATIONS
        .get_or_create(&vec![("driver", driver.to_owned())])
        .observe(took.as_secs_f64());
}

pub fn healing(driver: &str, outcome: &str) {
    HEALINGS
        .get_or_create(&vec![
            ("driver", driver.to_owned()),
            ("outcome", outcome.to_owned()),
        ])
        .inc();
}

/// Adds a gauge that is read at each scrape, so that it cannot drift from what it describes.
pub fn gauge(
    name: &'static str,
    help: &'static str,
    read: impl Fn() -> Vec<(Labels, u64)> + Send + Sync + 'static,
) {
    lock(&REGISTRY).register_collector(Box::new(ScrapedGauge {
        name,
        help,
        read: Box::new(read),
    }));
}

struct ScrapedGauge {
    name: &'static str,
    help: &'static str,
    read: Box<dyn Fn() -> Vec<(Labels, u64)> + Send + Sync>,
}

impl fmt::Debug for ScrapedGauge {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)
    }
}

impl Collector for ScrapedGauge {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let mut encoder =
            encoder.encode_descriptor(self.name, self.help, None, MetricType::Gauge)?;
        (self.read)()
            .iter()
            .try_for_each(|(labels, value)| match labels.is_empty() {
                true => encoder.encode_gauge(value),
                false => encoder.encode_family(labels)?.encode_gauge(value),
            })
    }
}

pub fn exposition() -> String {
    let mut text = String::new();
    // Writing to a String cannot fail.
    let _ = text::encode(&mut text, &lock(&REGISTRY));
    text
}
