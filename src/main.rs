fn main() -> std::process::ExitCode {
    flexor::run()
}
