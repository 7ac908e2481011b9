// Package clients tests the gateway with Go's HTTP stack and client-go. The cluster suites build
// it with `go test -c`, and run it on the API server's host.
package clients

import (
	"os"
	"testing"

	typedcore "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// admin is the cluster administrator's connection to the API server.
func admin() (*rest.Config, *typedcore.CoreV1Client) {
	config := must(clientcmd.BuildConfigFromFlags("", os.Getenv("KUBECONFIG")))
	config.QPS = -1
	return config, must(typedcore.NewForConfig(config))
}

func edgeIsSimulated() bool { return os.Getenv("KUBEEDGE_BIN") == "" }

func needsRealEdge(t *testing.T) {
	if edgeIsSimulated() {
		t.Skip("needs KUBEEDGE_BIN")
	}
}
