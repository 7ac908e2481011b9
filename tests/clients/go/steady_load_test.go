package clients

import (
	"bytes"
	"context"
	"fmt"
	"net/url"
	"os"
	"os/signal"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	core "k8s.io/api/core/v1"
	v1 "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/tools/remotecommand"
)

// TestSteadyLoad sends a log read and an exec every LOAD_EVERY, and a scrape with every tenth, until SIGTERM.
// It prints a line for each.
// The execs take turns among EXEC_PODS. With RECORD_EXECS set, each adds its number to that file in its pod.
func TestSteadyLoad(t *testing.T) {
	config, _ := admin()
	config.QPS = -1
	client := must(v1.NewForConfig(config))
	stopped, stop := signal.NotifyContext(t.Context(), syscall.SIGTERM)
	defer stop()
	var running sync.WaitGroup
	try := func(kind string, number int, wanted string, request func(context.Context) ([]byte, error)) {
		running.Add(1)
		go func() {
			defer running.Done()
			ctx, cancel := context.WithTimeout(t.Context(), 30*time.Second)
			defer cancel()
			began := time.Now()
			if got, err := request(ctx); err != nil || !strings.Contains(string(got), wanted) {
				fmt.Printf("failed %s %d: %q %.300q\n", kind, number, fmt.Sprint(err), got)
			} else {
				fmt.Printf("ok %s %d %d\n", kind, number, time.Since(began).Milliseconds())
			}
		}()
	}
	pods := strings.Split(os.Getenv("EXEC_PODS"), ",")
	ticks := time.Tick(must(time.ParseDuration(os.Getenv("LOAD_EVERY"))))
	for number := 0; stopped.Err() == nil; number++ {
		<-ticks
		try("logs", number, "hello from edge-a", client.Pods("default").GetLogs("web", &core.PodLogOptions{}).DoRaw)
		if number%10 == 0 {
			try("scrape", number, "container_", client.RESTClient().Get().AbsPath("/api/v1/nodes/edge-a/proxy/metrics/cadvisor").DoRaw)
		}
		try("exec", number, fmt.Sprintln(number), func(ctx context.Context) ([]byte, error) {
			command := []string{"echo", fmt.Sprint(number)}
			if file := os.Getenv("RECORD_EXECS"); file != "" {
				command = []string{"sh", "-c", fmt.Sprintf("echo %d | tee -a %s", number, file)}
			}
			query := url.Values{"command": command, "stdout": {"1"}}
			target := config.Host + "/api/v1/namespaces/default/pods/" + pods[number%len(pods)] + "/exec?" + query.Encode()
			var stdout bytes.Buffer
			executor := must(remotecommand.NewWebSocketExecutor(config, "GET", target))
			err := executor.StreamWithContext(ctx, remotecommand.StreamOptions{Stdout: &stdout})
			return stdout.Bytes(), err
		})
	}
	running.Wait()
}
