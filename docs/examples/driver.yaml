# A FlexVolume driver that gives each pod a scratch tmpfs with a greeting in it.
apiVersion: flexor.dev/v1alpha1
kind: FlexDriver
metadata:
  name: example-scratch
spec:
  driver: example/scratch
  requires: [jq]
  inlineVolumes:
    namespaceSelector: {}
    allowedOptions: [greeting]
  source:
    script: |
      #!/bin/sh
      reply() { jq -cn --arg status "$1" --arg message "$2" '{status: $status, message: $message}'; }
      try() { output=$("$@" 2>&1) || { reply Failure "$output"; exit 1; }; }
      case $1 in
        init) echo '{"status": "Success", "capabilities": {"attach": false}}' ;;
        mount)
          try mount -t tmpfs -o size=16m,nodev,nosuid tmpfs "$2"
          printf %s "$3" | jq -r '.greeting // "hello"' >"$2/greeting"
          reply Success
          ;;
        unmount)
          if mountpoint -q "$2"; then try umount "$2"; fi
          reply Success
          ;;
        *) reply 'Not supported' ;;
      esac
