fn main() {
    kubectl_flexor::complete();
}
