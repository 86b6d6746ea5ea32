//! Reports the node's processor architecture.

/// This machine's architecture, as Kubernetes names it.
pub fn architecture() -> &'static str {
    kubernetes_name(std::env::consts::ARCH)
}

pub fn kubernetes_name(architecture: &str) -> &str {
    match architecture {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        "powerpc64" => "ppc64le",
        other => other,
    }
}
