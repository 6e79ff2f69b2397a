fn main() -> std::process::ExitCode {
    webhook_guard::cli::main()
}
