# Whoever may create any pod owns the node. This leaves Purser's account only its own kind.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: purser-pods
spec:
  matchConstraints:
    resourceRules:
      - { apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE] }
  matchConditions:
    - name: by-purser
      expression: request.userInfo.username == 'system:serviceaccount:' + request.namespace + ':purser'
  variables:
    - name: containers
      expression: object.spec.containers + object.spec.?initContainers.orValue([])
  validations:
    - message: a pod of Purser's shares no namespace with its node
      expression: >-
        !object.spec.?hostNetwork.orValue(false) && !object.spec.?hostPID.orValue(false)
        && !object.spec.?hostIPC.orValue(false)
    - message: a pod of Purser's mounts only empty folders and claims, and so no token
      expression: >-
        object.spec.?volumes.orValue([]).all(it, has(it.emptyDir) || has(it.persistentVolumeClaim))
    - message: a pod of Purser's reads no Secret and opens no port
      expression: >-
        variables.containers.all(it, !has(it.envFrom) && !has(it.ports)
        && it.?env.orValue([]).all(variable, !has(variable.valueFrom)))
    - message: a pod of Purser's is not privileged, and has few capabilities
      expression: >-
        variables.containers.all(it, !it.?securityContext.?privileged.orValue(false)
        && it.?securityContext.?capabilities.?add.orValue([]).all(name, name in ['CHOWN',
        'DAC_OVERRIDE', 'FOWNER', 'FSETID', 'KILL', 'NET_ADMIN', 'NET_BIND_SERVICE', 'SETGID',
        'SETPCAP', 'SETUID']))
    - message: a pod of Purser's has the runtime's own confinement
      expression: >-
        object.spec.?securityContext.?seccompProfile.?type.orValue('') == 'RuntimeDefault'
        && !has(object.spec.securityContext.appArmorProfile)
        && !has(object.spec.securityContext.seLinuxOptions)
        && variables.containers.all(it, !it.?securityContext.?seccompProfile.hasValue()
        && !it.?securityContext.?appArmorProfile.hasValue()
        && !it.?securityContext.?seLinuxOptions.hasValue()
        && !it.?securityContext.?procMount.hasValue())
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: purser-pods
spec:
  policyName: purser-pods
  validationActions: [Deny]
