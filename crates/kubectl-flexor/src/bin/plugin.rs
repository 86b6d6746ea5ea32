fn main() -> std::process::ExitCode {
    kubectl_flexor::run()
}
