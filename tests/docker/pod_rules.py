"""Pod checks that the schema lacks: references, enums, and the restricted security level."""

from streamer.units import parse_size

VOLUME_KINDS = {"configMap", "csi", "downwardAPI", "emptyDir", "ephemeral", "projected", "secret"}
PROBES = ("startupProbe", "livenessProbe", "readinessProbe")
ENUMS = {
    "restartPolicy": {"Always"},
    "medium": {"Memory"},
    "imagePullPolicy": {"Always", "IfNotPresent", "Never"},
    "protocol": {"TCP", "UDP", "SCTP"},
}


def fields(value):
    """Every key and value, at any depth."""
    if isinstance(value, dict):
        yield from value.items()
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from fields(item)


def objections(pod):
    for key, value in fields(pod):
        if key in ENUMS and value not in ENUMS[key]:
            yield f"{key} cannot be {value}"
        if key in ("hostNetwork", "hostPID", "hostIPC", "hostPort", "privileged", "add") and value:
            yield f"restricted: {key}"
        if key in ("sysctls", "seLinuxOptions", "procMount", "appArmorProfile"):
            yield f"restricted: {key}"
        if key in ("memory", "sizeLimit"):
            parse_size(value)
    for volume in pod["volumes"]:
        if not set(volume) - {"name"} <= VOLUME_KINDS | {"persistentVolumeClaim"}:
            yield f"restricted: the kind of {volume['name']}"
    for container in pod["initContainers"] + pod["containers"]:
        yield from _unconfined(pod["securityContext"] | container["securityContext"])
        yield from _dangling(pod, container)


def _unconfined(context):
    held = {
        "runAsNonRoot": context.get("runAsNonRoot") is True and context.get("runAsUser") != 0,
        "allowPrivilegeEscalation": context.get("allowPrivilegeEscalation") is False,
        "capabilities": "ALL" in context.get("capabilities", {}).get("drop", []),
        "seccompProfile": context.get("seccompProfile") == {"type": "RuntimeDefault"},
        "readOnlyRootFilesystem": context.get("readOnlyRootFilesystem") is True,
    }
    return [f"restricted: {name}" for name, holds in held.items() if not holds]


def _dangling(pod, container):
    probed = [{"name": container[p]["httpGet"]["port"]} for p in PROBES if p in container]
    for kind, used, defined in [
        ("volume", container["volumeMounts"], pod["volumes"]),
        ("claim", container["resources"].get("claims", []), pod.get("resourceClaims", [])),
        ("port", probed, container.get("ports", [])),
    ]:
        for name in {item["name"] for item in used} - {item["name"] for item in defined}:
            yield f"no {kind} is named {name}"
