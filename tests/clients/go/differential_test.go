package clients

import (
	"fmt"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	core "k8s.io/api/core/v1"
	meta "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"
)

// A twin is the test's pod on one node, with the two ways to reach it.
type twin struct {
	pod       *core.Pod
	kubelet   string
	apiServer *rest.Config
}

// An outcome is what a client can see of one request.
type outcome struct {
	Status  int
	Headers string
	Body    string
	Ending  string
}

func (it outcome) String() string {
	return fmt.Sprintf("%d %s, body %.300q, ending %.300q", it.Status, it.Headers, it.Body, it.Ending)
}

// A probe is sent to both twins, and their outcomes must be the same unless a difference stands.
type probe struct {
	name string
	send func(twin) outcome
	// The simulated edge answers like a kubelet only in the status of the plainest requests.
	simulated bool
	stands    difference
}

// A difference names its row in docs/kubelet.md, and the status that the gateway gives instead.
type difference struct {
	row    string
	status int
}

const refusalWording = "The text of a refusal"

func twinNamed(t *testing.T, name string) twin {
	config, client := admin()
	pod := must(client.Pods("default").Get(t.Context(), name, meta.GetOptions{}))
	node := must(client.Nodes().Get(t.Context(), pod.Spec.NodeName, meta.GetOptions{})).Status
	internal := slices.IndexFunc(node.Addresses, func(it core.NodeAddress) bool { return it.Type == core.NodeInternalIP })
	return twin{pod, fmt.Sprintf("https://%s:%d", node.Addresses[internal].Address, node.DaemonEndpoints.KubeletEndpoint.Port), config}
}

// url fills in POD, UID and NODE. A path under /api goes through the API server, and any other to the kubelet.
func (side twin) url(path string) string {
	host := side.kubelet
	if strings.HasPrefix(path, "/api/") {
		host = side.apiServer.Host
	}
	return host + strings.NewReplacer("POD", side.pod.Name, "UID", string(side.pod.UID), "NODE", side.pod.Spec.NodeName).Replace(path)
}

var volatile = regexp.MustCompile(`[0-9a-f]{64}|\d{4}-\d\d-\d\dT[\d:.]+(Z|[+-]\d\d:\d\d)|\d+(\.\d+){3}:\d+`)

// observe removes what rightly differs between two nodes: names, container IDs, times and addresses.
func (side twin) observe(it probe) outcome {
	seen := it.send(side)
	names := strings.NewReplacer(side.pod.Name, "POD", string(side.pod.UID), "UID", side.pod.Spec.NodeName, "NODE")
	seen.Body, seen.Ending = volatile.ReplaceAllString(names.Replace(seen.Body), "*"), volatile.ReplaceAllString(names.Replace(seen.Ending), "*")
	// edged and the kubelet are built with different releases of Prometheus's library.
	seen.Headers = strings.Replace(seen.Headers, "escaping=values", "escaping=underscores", 1)
	// Logs have no type. The API server's proxy guesses one if their first bytes arrive before it has sent the head.
	if strings.Contains(it.name, "/proxy/containerLogs/") {
		seen.Headers = strings.Replace(seen.Headers, " Content-Type[text/plain; charset=utf-8]", "", 1)
	}
	return seen
}

func TestDifferential(t *testing.T) {
	kubelet, edge := twinNamed(t, "twin-1"), twinNamed(t, "twin-2")
	manual := string(must(os.ReadFile(os.Getenv("DIFFERENCES"))))
	compared, skipped := 0, 0
	for _, it := range slices.Concat(routeProbes(), logProbes(), credentialProbes(), upgradeProbes()) {
		t.Run(it.name, func(t *testing.T) {
			if edgeIsSimulated() && !it.simulated && it.stands.status < 400 {
				skipped++
				needsRealEdge(t)
			}
			compared++
			wanted, got := kubelet.observe(it), edge.observe(it)
			if wanted.Status == 0 {
				t.Fatalf("the kubelet gave no answer: %+v", wanted)
			}
			row := it.stands.row
			switch {
			case row != "":
				if got.Status != it.stands.status || got == wanted {
					t.Errorf("%q no longer holds:\nkubelet %v\ngateway %v", row, wanted, got)
				}
			case got.Status == wanted.Status && strings.Contains(got.Body+got.Ending, "edgegate: "):
				row = refusalWording
			case got.Status != wanted.Status || (got != wanted && !edgeIsSimulated()):
				t.Errorf("\nkubelet %v\ngateway %v", wanted, got)
			}
			if row != "" && !strings.Contains(manual, "\n| "+row) {
				t.Errorf("the manual has no row %q", row)
			}
		})
	}
	fmt.Printf("note: %d requests compared, %d skipped\n", compared, skipped)
}
